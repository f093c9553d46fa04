"""The `adllie` command."""

from adllie.cli.parser import main

__all__ = ["main"]
