"""adllie's Fourier operators as products with DFT matrices, for an ONNX file of one image size.

ONNX's own DFT is missing from many runtimes, and leaves the sign of a zero imaginary part undefined.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import adllie_arch.layers.fft  # noqa: F401  # defines the operators


class MatrixFourier:
    """Caches the matrices, so that one trace computes each of them once."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def get_replacements(self) -> dict[object, Callable[..., Tensor]]:
        return {torch.ops.adllie.rfft2.default: self._transform, torch.ops.adllie.irfft2.default: self._invert}

    def _get_matrices(self, size: int, bin_count: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (size, bin_count) cosines and sines. Their zeros are exact, so real bins stay real."""
        if (size, bin_count) not in self._matrices:
            # Derived from the input, as the exporter would store a constant matrix again at each use.
            indices = torch.arange(size) + (0 * like.flatten()[:1]).long()
            steps = indices[:, None] * indices[:bin_count] % size
            angles = 2 * np.pi / size * np.arange(size)
            cosine, sine = (torch.from_numpy(part.round(12)).float() for part in (np.cos(angles), np.sin(angles)))
            self._matrices[size, bin_count] = cosine[steps], sine[steps]
        return self._matrices[size, bin_count]

    def _transform(self, signal: Tensor) -> Tensor:
        height, width = (int(side) for side in signal.shape[-2:])
        # Without its offset a constant map has exactly zero bins, as under an FFT, instead of noise with any phase.
        corner = signal[..., :1, :1]
        mean = (signal - corner).mean((-2, -1), keepdim=True)
        centred = signal - corner - mean
        cosine, sine = self._get_matrices(width, width // 2 + 1, corner)
        real, imag = centred @ cosine, -(centred @ sine)
        cosine, sine = self._get_matrices(height, height, corner)
        real, imag = cosine @ real + sine @ imag, cosine @ imag - sine @ real
        row_mask, column_mask = (
            torch.from_numpy(np.eye(*shape, dtype=np.float32)) for shape in ((height, 1), (1, width // 2 + 1))
        )
        offset = (corner + mean) * (height * width) * row_mask * column_mask
        return torch.stack([real + offset, imag], -1)

    def _invert(self, real: Tensor, imag: Tensor, width: int) -> Tensor:
        height, width = int(real.shape[-2]), int(width)
        cosine, sine = self._get_matrices(height, height, real)
        real, imag = cosine @ real - sine @ imag, cosine @ imag + sine @ real
        columns = np.arange(width // 2 + 1)
        occurrences = torch.from_numpy(np.where(2 * columns % width == 0, 1, 2).astype(np.float32))
        cosine, sine = self._get_matrices(width, width // 2 + 1, real)
        return (real * occurrences) @ cosine.T - (imag * occurrences) @ sine.T
