"""From settings and a source's headers to a plan. Nothing here writes, or runs a task."""
