"""Copies images between host and device. On CUDA, integers are converted on the device and copies are asynchronous."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Image = np.ndarray | Tensor  # (H, W, C) of uint8, uint16 or float; or (C, H, W) of float on [0, 1]

_MAX_PINNED_BYTES = 2**26  # PyTorch never frees pinned memory, so larger copies are pageable and synchronous
_INTEGER_DTYPES = {"B": torch.uint8, "H": torch.uint16}


def get_transfer_dtype(dtype: np.dtype) -> torch.dtype:
    return _INTEGER_DTYPES.get(dtype.char, torch.float32)


def _allocate_host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """PyTorch reuses a pinned buffer only after its copies have finished, so callers need not keep it alive."""
    is_pinned = device.type == "cuda" and math.prod(shape) * dtype.itemsize <= _MAX_PINNED_BYTES
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=is_pinned)


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A pageable source is staged before the call returns, so non_blocking is safe for both kinds of buffer.
    return _allocate_host_buffer(tensor.shape, tensor.dtype, device).copy_(tensor).to(device, non_blocking=True)


def upload_images(images: Sequence[Image], device: torch.device) -> Tensor:
    """Return (B, C, H, W) on [0, 1], for images of one size and dtype. Arrays become float32."""
    if isinstance(images[0], Tensor):
        return torch.stack([upload_tensor(torch.as_tensor(image), device) for image in images])
    buffer = _allocate_host_buffer((len(images), *images[0].shape), get_transfer_dtype(images[0].dtype), device)
    for row, image in zip(buffer.numpy(), images, strict=True):
        row[...] = image  # NumPy accepts read-only, reversed and big-endian arrays
    values = (buffer.to(device, non_blocking=True) if device.type == "cuda" else buffer).float()
    if not buffer.is_floating_point():
        # CUDA would multiply by the reciprocal of a Python scalar, which rounds differently from the CPU.
        values /= values.new_full((), torch.iinfo(buffer.dtype).max)
    return values.to(device).permute(0, 3, 1, 2)


def start_download(tensor: Tensor) -> Tensor:
    """Return a host copy of a CUDA tensor, valid once the current stream gets here. Other tensors are not copied."""
    if not tensor.is_cuda:
        return tensor
    buffer = _allocate_host_buffer(tensor.shape, tensor.dtype, tensor.device)
    return buffer.copy_(tensor, non_blocking=buffer.is_pinned())


def quantize_images(images: Tensor, dtype: np.dtype) -> Tensor:
    """Clamp (B, C, H, W) to [0, 1] and return contiguous (B, H, W, C), on the host unless `images` is on CUDA."""
    values = (images if images.is_cuda else images.cpu()).permute(0, 2, 3, 1).float().clamp(0, 1)
    target_dtype = get_transfer_dtype(dtype)
    if not target_dtype.is_floating_point:
        values.mul_(torch.iinfo(target_dtype).max).round_()
    return values.to(target_dtype, memory_format=torch.contiguous_format).contiguous()
