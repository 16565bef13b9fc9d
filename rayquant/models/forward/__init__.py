"""Running one decoder layer, whole or in part."""
