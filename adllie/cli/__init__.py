"""The `adllie` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

These modules import torch, NumPy and pydantic only inside functions, so that help and usage errors are instant.
"""

from adllie.cli.parser import main

__all__ = ["main"]
