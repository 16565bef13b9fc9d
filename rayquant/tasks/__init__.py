"""What a worker does: fetch, call `methods`, and store. Nothing here knows Ray."""
