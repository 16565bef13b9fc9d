"""The transformers boundary: skeleton, one layer at a time, experts and folds."""
