"""The driver: plan, layer loop, checkpoints and assembly."""
