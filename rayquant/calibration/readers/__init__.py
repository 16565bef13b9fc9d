"""Finding data files, and reading their rows as they are stored."""
