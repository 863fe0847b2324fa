"""The `anyreel` command."""

from anyreel.cli.entry import main

__all__ = ["main"]
