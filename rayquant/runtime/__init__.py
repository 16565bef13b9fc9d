"""Running a packed model."""
