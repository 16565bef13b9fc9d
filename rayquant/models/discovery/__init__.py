"""Finding a layer's structure by experiments on a tiny random copy of the model."""
