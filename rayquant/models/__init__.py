"""The transformers boundary: meta model, one layer at a time, experts and folds."""
