"""Wide 3 x 3 convolutions by Winograd's F(6, 3) algorithm, whose main product has a fifth of the multiplications."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adllie_arch.cpu.dispatch import is_cpu_inference

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity
_TILE_SIZE = len(_POINTS) - 1
_WINDOW_SIZE = _TILE_SIZE + 2
_MIN_CHANNELS = 64  # below this, the transforms cost more than they save
MIN_PIXELS = 48**2  # likewise, for transforming the weights


def _build_vandermonde(term_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    rows = [[point**power for power in range(term_count)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (term_count - 1) + [1]], dtype=torch.float64, device="cpu")


@functools.cache
def _get_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of the input, the weights and the output."""
    input_transform = _build_vandermonde(_WINDOW_SIZE).inverse().T
    matrices = input_transform, _build_vandermonde(3), _build_vandermonde(_TILE_SIZE).T
    return tuple(matrix.float().contiguous() for matrix in matrices)  # type: ignore[return-value]


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` along the first two axes of `tiles`, and flatten the rest."""
    rows, columns = matrix.shape
    return torch.bmm(matrix.expand(rows, -1, -1), (matrix @ tiles.reshape(columns, -1)).view(rows, columns, -1))


def transform_weight(weight: Tensor) -> Tensor:
    """Return (64, input channels, output channels) for a convolution's weight."""
    return _transform_tiles(_get_transforms()[1], weight.permute(2, 3, 1, 0)).view(-1, *weight.shape[1::-1])


def convolve(features: Tensor, transformed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.conv2d(features, weight, bias, padding=1)` of a float32 map, within about 1e-5 of its scale."""
    input_transform, _, output_transform = _get_transforms()
    batch_size, channels, height, width = features.shape
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % _TILE_SIZE, 1, 1 + -height % _TILE_SIZE))
    windows = padded.unfold(1, _WINDOW_SIZE, _TILE_SIZE).unfold(2, _WINDOW_SIZE, _TILE_SIZE)
    row_count, column_count = windows.shape[1:3]
    result = features.new_empty(
        batch_size, row_count, _TILE_SIZE, column_count, _TILE_SIZE, transformed_weight.shape[2]
    )
    band_rows = max(channels // (batch_size * column_count), 1)  # the spectra fill as much cache as the weights
    for band, result_band in zip(windows.split(band_rows, 1), result.split(band_rows, 1), strict=True):
        spectra = _transform_tiles(input_transform, band.permute(4, 5, 0, 1, 2, 3)).view(_WINDOW_SIZE**2, -1, channels)
        tiles = _transform_tiles(output_transform, spectra @ transformed_weight)
        destination = result_band.permute(2, 4, 0, 1, 3, 5)
        torch.add(tiles.view(destination.shape), 0 if bias is None else bias, out=destination)
    return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)


class _WinogradMode(TorchFunctionMode):
    is_thread_safe = True

    def __init__(self) -> None:
        super().__init__()
        self.transform_weight = functools.lru_cache(6)(transform_weight)  # the patches of a block share its weights

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):  # stride, padding, dilation, groups
            features, weight, bias = args[:3]
            is_wide = weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= _MIN_CHANNELS
            if is_wide and features.dtype == torch.float32 and features[:, 0].numel() >= MIN_PIXELS:
                return convolve(features, self.transform_weight(weight), bias)
        return function(*args, **kwargs or {})


def use_winograd(image: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context that applies `convolve` to each suitable `nn.Conv2d` of this thread, in CPU inference.

    It is limited to AVX2, where it was measured: wider vectors speed up the direct method more than the transforms.
    """
    if is_cpu_inference(image) and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return contextlib.nullcontext() if torch.is_autocast_enabled("cpu") else _WinogradMode()
    return contextlib.nullcontext()
