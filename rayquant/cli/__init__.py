"""The command line."""

from rayquant.cli.commands import app, main

__all__ = ["app", "main"]
