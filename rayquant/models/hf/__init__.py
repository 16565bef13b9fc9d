"""transformers' configs, tokenizers and model classes, built without weights."""
