"""Random crops of well-lit photos, from which PDS synthesizes training pairs."""

import math

import cv2
import numpy as np

from adllie_model.data.pairing import ArrayOrTiledImage, PairedImages
from adllie_model.pds.random import sample_log_uniform

_SCALE_RANGE = (0.5, 1.5)  # further upscaling would make grain resemble correlated noise
_RESCALE_PROBABILITY = 0.7
_BLUR_STD_RANGE = (0.6, 2.4)  # pixels; a large sensor resolves less per pixel than a downscaled photo
_BLUR_PROBABILITY = 0.6
_CONTRAST_RANGE = (0.15, 0.8)  # faint texture is rare in stock photos, and a denoiser that has not seen it erases it
_CONTRAST_PROBABILITY = 0.3  # of the crops that are not blurred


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
