"""Targets for a network that only restores: crops of clean photos, and references at their input's exposure."""

import itertools
import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from adllie_model.data.pairing import ArrayOrTiledImage, Pair, PairedImages
from adllie_model.image_io.pixels import from_unit_range, to_unit_range
from adllie_model.pds.random import sample_log_uniform

_SCALE_RANGE = (0.5, 1.5)  # further upscaling would make grain resemble correlated noise
_RESCALE_PROBABILITY = 0.7
_BLUR_STD_RANGE = (0.6, 2.4)  # pixels; a large sensor resolves less per pixel than a downscaled photo
_BLUR_PROBABILITY = 0.6
_CONTRAST_RANGE = (0.15, 0.8)  # faint texture is rare in stock photos, and a denoiser that has not seen it erases it
_CONTRAST_PROBABILITY = 0.3  # of the crops that are not blurred
_FIT_PIXEL_COUNT = 2**15
_ILLUMINATION_STD = 40.0  # pixels; a smaller one puts halos into the target
_ILLUMINATION_STRIDE = 4
_CLIPPED_LEVEL = 0.985


def compute_photo_probabilities(images: PairedImages) -> np.ndarray:
    """Return probabilities proportional to the side of each photo: by area, a few large photos would dominate."""
    sides = np.sqrt(np.prod(images.high.read_sizes([pair.high for pair in images.pairs]), 1))
    return sides / sides.sum()


def sample_photo_crop(photo: ArrayOrTiledImage, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a randomly rescaled crop, which may be blurred or have less local contrast, `size` pixels square."""
    scale = sample_log_uniform(rng, _SCALE_RANGE) if rng.random() < _RESCALE_PROBABILITY else 1
    side = min(math.ceil(size / scale), *photo.shape[:2])
    top, left = (int(rng.integers(length - side + 1)) for length in photo.shape[:2])
    interpolation = cv2.INTER_AREA if side > size else cv2.INTER_CUBIC
    crop = cv2.resize(photo[top : top + side, left : left + side], (size, size), interpolation=interpolation)
    if rng.random() < _BLUR_PROBABILITY:
        crop = cv2.GaussianBlur(crop, (0, 0), sample_log_uniform(rng, _BLUR_STD_RANGE))
    elif rng.random() < _CONTRAST_PROBABILITY:
        contrast = sample_log_uniform(rng, _CONTRAST_RANGE)
        crop = cv2.addWeighted(crop, contrast, cv2.GaussianBlur(crop, (0, 0), rng.uniform(2, 12)), 1 - contrast, 0)
    return crop


def _blur_image(image: np.ndarray, std: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), std)


def _blur_illumination(image: np.ndarray) -> np.ndarray:
    """Blur at a reduced size, as the kernel is wide."""
    size = image.shape[1::-1]
    reduced = cv2.resize(image, [math.ceil(side / _ILLUMINATION_STRIDE) for side in size], interpolation=cv2.INTER_AREA)
    return cv2.resize(_blur_image(reduced, _ILLUMINATION_STD / _ILLUMINATION_STRIDE), size)


def _compute_error_scale(image: np.ndarray) -> np.ndarray:
    """Return the (H, W, 1) positive brightness to which an error is relative once the image is brightened."""
    brightness = np.maximum(image @ np.full((3, 1), 1 / 3, np.float32), 0)
    return brightness + brightness.mean() / 4 + 0.002


def _expand_cubic(colors: np.ndarray) -> np.ndarray:
    """Return the (20, N) monomials of degree 0 to 3 of (N, 3) colors."""
    terms = [np.ones(len(colors), colors.dtype), *np.ascontiguousarray(colors.T)]
    return np.stack([a * b * c for a, b, c in itertools.combinations_with_replacement(terms, 3)])


def _fit_colors(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Map `source` onto `target` with the cubic in red, green and blue that has the least squared relative error."""
    colors = 2 * source.reshape(-1, 3) - 1
    indices = np.linspace(0, len(colors) - 1, min(len(colors), _FIT_PIXEL_COUNT), dtype=int)
    basis = _expand_cubic(colors[indices].astype(np.float64))
    scale = _compute_error_scale(_blur_image(target, 1.5)).reshape(-1)[indices]  # noisy weights would bias the fit
    weighted_basis = basis * (scale.mean() / scale) ** 2
    gram = weighted_basis @ basis.T + 1e-3 * np.eye(len(basis))
    coefficients = np.linalg.solve(gram, weighted_basis @ target.reshape(-1, 3)[indices]).astype(np.float32)
    chunks = (colors[start : start + _FIT_PIXEL_COUNT] for start in range(0, len(colors), _FIT_PIXEL_COUNT))
    return np.concatenate([_expand_cubic(chunk).T @ coefficients for chunk in chunks]).reshape(target.shape)


def match_exposure(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return `high` with the tones and illumination of `low`, in 16 bits, as it spans few 8-bit levels."""
    low, high = to_unit_range(low), to_unit_range(high)
    fitted = _fit_colors(high, low)
    scale = _compute_error_scale(fitted)
    target = fitted + scale * _blur_illumination((low - fitted) / scale)
    is_clipped = (high > _CLIPPED_LEVEL) @ np.ones(3, bool)  # only `low` has detail there
    clipped_weight = np.minimum(2 * _blur_image(is_clipped.astype(np.float32), 1.5), 1)[..., None]
    return from_unit_range(target + clipped_weight * (_blur_image(low, 0.5) - target), np.dtype(np.uint16))


@dataclass(frozen=True)
class MatchedImages(PairedImages):
    """The pairs of `unmatched`, whose references pass through `match_exposure` as they are decoded."""

    unmatched: PairedImages = field(kw_only=True)

    def open(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        low, high = (image[:, :] for image in self.unmatched.open(pair))
        return low, match_exposure(low, high)
