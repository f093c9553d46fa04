"""Registers a function as a PyTorch operator, which the compiler then treats as a unit."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator(name: str, function: Callable[..., Any], shapes: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Return `torch.ops.adllie.<name>`. `shapes` makes empty results of the right size."""
    # torch.library.custom_op would import Dynamo, and Triton with it, on the first call: seconds for every command.
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(f"adllie::{name}", schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(f"adllie::{name}", "default", function)
    torch.library.register_fake(f"adllie::{name}", shapes)
    return getattr(torch.ops.adllie, name).default
