"""The one-sided 2-D FFT on pairs of real tensors, with the same result on every device.

Networks feed phases to convolutions and invert spectra that are not Hermitian. FFT libraries define neither the sign
of a zero imaginary part nor such an inverse, so both follow PyTorch's CPU backend here. The transforms are custom
operators, because Inductor generates no code for complex tensors.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from adllie_arch.operators import define_operator
from adllie_arch.precision import promote_to_float32

Norm = Literal["backward", "forward", "ortho"]
_FORWARD_POWER = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}  # the transform is divided by this power of its size
_CPU_CHUNK_BINS = 2**19  # bins per chunk of the inverse transform on a CPU


def _slice_self_conjugate_bins(size: int) -> slice:
    """Return the bins that are their own conjugates: DC and, at an even size, Nyquist."""
    return slice(0, 1) if size % 2 else slice(0, size // 2 + 1, size // 2)


def _count_column_occurrences(width: int, like: Tensor) -> Tensor:
    """Return how often each column of the half spectrum occurs in the full one."""
    column = torch.arange(width // 2 + 1, device=like.device)
    return 2 - ((column == 0) | (2 * column == width)).to(like.dtype)


def _compute_rfft2(signal: Tensor) -> Tensor:
    """Unnormalised transform, (..., H, W) to (..., H, W // 2 + 1, 2)."""
    height, width = signal.shape[-2:]
    spectrum = torch.view_as_real(torch.fft.rfft2(signal)).contiguous()
    # A negative real bin lies on the branch cut. +0 gives it the phase +pi; otherwise rounding picks the sign.
    spectrum[..., _slice_self_conjugate_bins(height), _slice_self_conjugate_bins(width), 1].zero_()
    return spectrum


def _symmetrize_columns(part: Tensor, sign: int, width: int) -> Tensor:
    edges = part[..., _slice_self_conjugate_bins(width)]
    mean = edges.add(edges.flip(-2).roll(1, -2), alpha=sign) / 2
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
        edges.copy_(mean)
        return part
    # Inductor may fuse the in-place write with the reads of the flipped columns, and a trace omits it.
    column = torch.arange(part.shape[-1], device=part.device)
    return torch.where(column == 0, mean[..., :1], torch.where(2 * column == width, mean[..., -1:], part))


def make_hermitian(real: Tensor, imag: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Drop the part of a half spectrum that the inverse ignores: at most two columns. May overwrite its arguments."""
    return _symmetrize_columns(real, 1, width), _symmetrize_columns(imag, -1, width)


def _invert_chunk(real: Tensor, imag: Tensor, width: int) -> Tensor:
    bins = torch.complex(real, imag)
    if not bins.is_cpu:  # cuFFT's result is otherwise undefined
        bins = torch.complex(*make_hermitian(bins.real, bins.imag, width))
    return torch.fft.irfft2(bins, (bins.shape[-2], width), norm="forward")


def _compute_irfft2(real: Tensor, imag: Tensor, width: int) -> Tensor:
    """Unnormalised inverse of `_compute_rfft2`."""
    planes_per_chunk = max(_CPU_CHUNK_BINS // math.prod(real.shape[-2:]), torch.get_num_threads())
    if not real.is_cpu or math.prod(real.shape[:-2]) <= planes_per_chunk:
        return _invert_chunk(real, imag, width).contiguous()
    # PyTorch copies the spectrum several times, so the CPU path inverts it in chunks that fit the cache.
    signal = real.new_empty(*real.shape[:-1], width)
    for planes, *parts in zip(
        *(part.flatten(0, -3).split(planes_per_chunk) for part in (signal, real, imag)), strict=True
    ):
        planes.copy_(_invert_chunk(parts[0], parts[1], width))
    return signal


def _save_width(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.width = (inputs[0] if len(inputs) == 1 else output).shape[-1]


def _compute_rfft2_gradient(ctx: Any, grad: Tensor) -> Tensor:
    return _irfft2_operator(*(part / _count_column_occurrences(ctx.width, grad) for part in grad.unbind(-1)), ctx.width)


def _compute_irfft2_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    real, imag = (
        part * _count_column_occurrences(ctx.width, grad) for part in _rfft2_operator(grad.contiguous()).unbind(-1)
    )
    return real, imag, None


_rfft2_operator = define_operator(
    "rfft2", _compute_rfft2, lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2 + 1, 2)
)
_irfft2_operator = define_operator(
    "irfft2", _compute_irfft2, lambda real, imag, width: real.new_empty(*real.shape[:-1], width)
)
torch.library.register_autograd(_rfft2_operator, _compute_rfft2_gradient, setup_context=_save_width)
torch.library.register_autograd(_irfft2_operator, _compute_irfft2_gradient, setup_context=_save_width)


def _normalize_transform(values: Tensor, pixel_count: int, power: float) -> Tensor:
    return values / pixel_count**power if power else values


def rfft2(signal: Tensor, norm: Norm = "backward") -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts of `torch.fft.rfft2(signal)`, in at least float32. They are strided views."""
    spectrum = _rfft2_operator(promote_to_float32(signal).contiguous())
    real, imag = _normalize_transform(spectrum, math.prod(signal.shape[-2:]), _FORWARD_POWER[norm]).unbind(-1)
    return real, imag


def irfft2(real: Tensor, imag: Tensor, width: int, norm: Norm = "backward") -> Tensor:
    """Return `torch.fft.irfft2` of a half spectrum, at the spectrum's height and the given width."""
    signal = _irfft2_operator(promote_to_float32(real), promote_to_float32(imag), width)
    return _normalize_transform(signal, real.shape[-2] * width, 1 - _FORWARD_POWER[norm])


def to_polar(real: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]:
    """Return amplitude and phase. A zero bin, as in a constant image, has about 0 for both, and no gradient."""
    real, imag = real + 1e-18, imag + 1e-30  # a zero of either sign now lies on the positive side of the branch cut
    if real.requires_grad:
        is_nonzero = real.square() + imag.square() > 1e-24
        real, imag = (torch.where(is_nonzero, part, part.detach()) for part in (real, imag))
    return (real * real).addcmul_(imag, imag).sqrt_(), torch.atan2(imag, real)


def from_polar(amplitude: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
    """Return real and imaginary parts. Unlike in `torch.polar`, the amplitude may be negative."""
    return phase.cos().mul_(amplitude), phase.sin().mul_(amplitude)


def expand_half_spectrum(half: Tensor, width: int) -> Tensor:
    """Extend a quantity that is even in frequency, such as a real image's amplitude, to the full spectrum."""
    return torch.cat([half, half[..., 1 : (width + 1) // 2].flip(-2, -1).roll(1, -2)], -1)
