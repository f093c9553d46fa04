"""The scan as one PyTorch operator, which torch.compile treats as a unit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adllie_arch.operators import define_operator
from adllie_arch.precision import float32
from adllie_arch.scan import tiled
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.selection import import_backend, should_use_kernels

_TILES_IN_FLIGHT = 1 << 14  # about three times what an H100 holds at once
_MIN_SEGMENT_LENGTH = 32
_MAX_TRAINING_SEGMENT_LENGTH = 128  # the rounding error of the gradients grows with it


def _choose_segment_length(operands: Operands, use_kernels: bool, save: bool) -> int:
    """Return the number of steps between the states that the forward pass saves."""
    if not use_kernels:
        return tiled.choose_tile_length(operands, save)
    # Short segments fill the GPU, but their states take memory and are propagated one after another.
    length = operands.u.shape[1] * operands.count_tiles() // _TILES_IN_FLIGHT // 16 * 16  # Triton specializes on 16
    return max(_MIN_SEGMENT_LENGTH, min(length, _MAX_TRAINING_SEGMENT_LENGTH) if save else length)


def _make_contiguous(operands: Sequence[Tensor]) -> Operands:
    return Operands(*(operand.contiguous() for operand in operands))


def _run_forward(operands: Sequence[Tensor], steps: int, kernels: bool, save: bool) -> tuple[Tensor, Tensor]:
    return import_backend(kernels).forward(_make_contiguous(operands), steps, save)


def _run_backward(operands: Sequence[Tensor], steps: int, kernels: bool, starts: Tensor, dy: Tensor) -> list[Tensor]:
    backward = float32(import_backend(kernels).backward)  # the caller may be inside autocast
    return list(backward(_make_contiguous(operands), steps, starts.contiguous(), dy.contiguous()))


def _allocate_outputs(operands: Sequence[Tensor], steps: int, kernels: bool, save: bool) -> tuple[Tensor, Tensor]:
    return operands[0].new_empty(operands[0].shape), Operands(*operands).allocate_states(steps, save)


def _allocate_gradients(operands: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands[:6]]


def _save_context(ctx: Any, inputs: tuple[Sequence[Tensor], int, bool, bool], output: tuple[Tensor, Tensor]) -> None:
    operands, ctx.steps, ctx.kernels, save = inputs
    if not save:
        raise RuntimeError("this scan was traced for inference: trace it again with gradients enabled")
    ctx.save_for_backward(*operands, output[1])
    ctx.mark_non_differentiable(output[1])


def _compute_gradients(ctx: Any, dy: Tensor, dstarts: Tensor) -> tuple[list[Tensor | None], None, None, None]:
    *operands, starts = ctx.saved_tensors
    gradients = torch.ops.adllie.selective_scan_backward(operands, ctx.steps, ctx.kernels, starts, dy)
    return [*gradients, None, None], None, None, None


define_operator("selective_scan", _run_forward, _allocate_outputs)
define_operator("selective_scan_backward", _run_backward, _allocate_gradients)
torch.library.register_autograd("adllie::selective_scan", _compute_gradients, setup_context=_save_context)


def _check_shapes(operands: Operands) -> None:
    """Reject shapes that would make a kernel read out of bounds."""
    (B, L, E), (K, N, _), R = operands.u.shape, operands.A.shape, operands.weight.shape[-1]
    shapes = [(B, L, E), (B, L, K, R + 2 * N), (K, E, R), (K, E), (K, N, E), (K, E), (K, L), (K, L)]
    for name, operand, shape in zip(Operands._fields, operands, shapes, strict=True):
        if operand.shape != shape:
            raise ValueError(f"the scan expects {name} of shape {shape}, got {tuple(operand.shape)}")


@float32  # a decay of 0.999 is 1 in bf16
def _scan_in_float32(*tensors: Tensor) -> Tensor:
    operands = Operands(*tensors)
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    (K, N, E), R = operands.A.shape, operands.weight.shape[2]
    use_kernels = should_use_kernels(operands.u.device, (int(K), int(N), int(E), int(R)), save)
    segment_length = _choose_segment_length(operands, use_kernels, save)
    return torch.ops.adllie.selective_scan(list(tensors), segment_length, use_kernels, save)[0]


def selective_scan(operands: Operands) -> Tensor:
    """Return (B, L, E): the sum over the directions of y_t = <C_t, h_t> + D u_t, in at least float32.

    From h = 0, h_t = exp(step_t A) h_(t-1) + step_t u_t B_t. Differentiable once, in all but the routes.
    """
    _check_shapes(operands)
    return _scan_in_float32(*operands)
