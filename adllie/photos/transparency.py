"""Keeps the pixels under alpha 0 from affecting the visible ones, and leaves them unchanged in the result."""

import numpy as np

from adllie_model.image_io.color import apply_srgb_edit, get_effective_profile, to_srgb
from adllie_model.image_io.pixels import DecodedImage, ImageT


def _find_hidden_pixels(image: DecodedImage) -> np.ndarray | None:
    """Return an (H, W) mask, or None if it is uniform: some programs leave an unused alpha channel at 0."""
    if not image.has_transparency:
        return None
    is_hidden = image.alpha[..., 0] <= 0
    return is_hidden if is_hidden.any() and not is_hidden.all() else None


def _compute_reflection_indices(is_hidden: np.ndarray) -> np.ndarray:
    """Return a visible index for each hidden one of a 1-D mask, reflected about the nearest visible index."""
    visible, hidden = np.flatnonzero(~is_hidden), np.flatnonzero(is_hidden)
    nearest_rank = np.searchsorted((visible[:-1] + visible[1:]) / 2, hidden)
    rank = (nearest_rank + visible[nearest_rank] - hidden) % (2 * len(visible))
    return visible[np.minimum(rank, 2 * len(visible) - 1 - rank)]


def to_visible_srgb(image: DecodedImage) -> np.ndarray:
    """Return `to_srgb(image)`, with hidden pixels replaced by reflections of the visible ones.

    Unlike a constant or a blur, a reflection preserves the brightness and the noise, which the engine estimates.
    """
    if (is_hidden := _find_hidden_pixels(image)) is None:
        return to_srgb(image)
    srgb, is_hidden_row = np.array(to_srgb(image), order="C"), np.asarray(is_hidden.all(1))
    for row in np.flatnonzero(is_hidden.any(1) & ~is_hidden_row):
        srgb[row, is_hidden[row]] = srgb[row, _compute_reflection_indices(is_hidden[row])]
    srgb[is_hidden_row] = srgb[_compute_reflection_indices(is_hidden_row)]
    return srgb


def apply_visible_edit(image: ImageT, before: np.ndarray, after: np.ndarray, strength: float = 1) -> ImageT:
    """Return `apply_srgb_edit` of the visible pixels. `before` is from `to_visible_srgb`."""
    is_srgb = image.color_mode == "RGB" and not (image.premultiplied or get_effective_profile("RGB", image.profile))
    if is_srgb and strength == 1 and after.dtype == image.pixels.dtype:  # needs no conversion to float
        result = image.replace_fields(pixels=np.concatenate([after, image.alpha], 2))
    else:
        result = apply_srgb_edit(image, before, after, strength)
    if (is_hidden := _find_hidden_pixels(image)) is not None:
        np.copyto(result.pixels, image.pixels, where=is_hidden[..., None])
    return result
