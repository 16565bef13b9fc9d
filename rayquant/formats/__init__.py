"""Checkpoints on disk: their files, the packed formats, and the engines that load them."""
