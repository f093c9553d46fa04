"""Conversion between an image's color space and sRGB, in which the networks work."""

import functools
import re
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from adllie_arch.errors import UserError
from adllie_arch.layers.basic import LUMA_WEIGHTS
from adllie_model.image_io.pixels import (
    ColorMode,
    DecodedImage,
    ImageT,
    from_unit_range,
    iterate_row_slices,
    to_unit_range,
)
from adllie_model.srgb import decode_srgb

_CMS_COLOR_SPACES = {"L": "gray", "RGB": "rgb", "CMYK": "cmyk"}
_ColorSpace = tuple[ColorMode, bytes]  # with an ICC profile
_UINT16, _MAX_TABLE_ERROR = np.dtype(np.uint16), 0.1 / 255
_EPSILON = np.float32(1e-6)
# ITU-T H.273's transfer functions that are far from sRGB's. The others are gammas of about 2.2.
_HDR_TRANSFERS, _OTHER_TRANSFERS = {16: "HDR (PQ)", 18: "HDR (HLG)"}, {8: "linear", 9: "log", 10: "log"}
_ICC_TRANSFER = re.compile(rb"cicp\0{4}.(.)", re.DOTALL)
_ICC_DATE_BYTES, _FIXED_ICC_DATE = slice(24, 36), b"\x07\xd0\0\1\0\1" + bytes(6)
# The x and y of red, green and blue, by ITU-T H.273's code: BT.2020 and Display P3.
WIDE_PRIMARIES = {9: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046), 12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)}
_D65 = (0.3127, 0.329)


@functools.cache
def build_profile(primaries: tuple[float, ...] | None = None) -> bytes:
    """Return the ICC profile of sRGB, or of its curve and white point with other `primaries`."""
    curve = decode_srgb(np.linspace(0, 1, 1024)).astype(np.float32)
    options: dict[str, Any] = {"whitepoint": _D65, "primaries": primaries, "transferfunction": curve}
    profile = bytearray(imagecodecs.cms_profile("rgb", **options) if primaries else imagecodecs.cms_profile("srgb"))
    profile[_ICC_DATE_BYTES] = _FIXED_ICC_DATE  # the current time would make equal results differ
    return bytes(profile)


def check_transfer(image: DecodedImage) -> None:
    """Raise UserError if the pixels are HDR, or have another transfer function that no ICC profile describes."""
    match = _ICC_TRANSFER.search(image.profile or b"")
    unsupported = _HDR_TRANSFERS if image.profile else _HDR_TRANSFERS | _OTHER_TRANSFERS
    for transfer in match[1] if match else image.color_codes[1:]:
        if name := unsupported.get(transfer):
            raise UserError(f"its transfer function is {name}, which is not supported; export it as standard sRGB")


def _transform_colors(values: np.ndarray, source: _ColorSpace, target: _ColorSpace) -> np.ndarray:
    """Transform in float, as Little CMS's integer tables are imprecise near black. Its CMYK range is [0, 100]."""
    values = values * 100 if source[0] == "CMYK" else values
    result = imagecodecs.cms_transform(
        np.ascontiguousarray(values[..., 0] if source[0] == "L" else values),
        source[1],
        target[1],
        colorspace=_CMS_COLOR_SPACES[source[0]],
        outcolorspace=_CMS_COLOR_SPACES[target[0]],
        planar=False,
        intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        flags=imagecodecs.CMS.FLAGS.BLACKPOINTCOMPENSATION,
    )
    return np.atleast_3d(result / 100 if target[0] == "CMYK" else result)


@functools.lru_cache(8)
def _build_transform(source: _ColorSpace, target: _ColorSpace) -> Callable[[np.ndarray], np.ndarray]:
    """Return two lookup tables around a matrix if that equals Little CMS's transform, which takes 8 times as long.

    It does for Display P3, Adobe RGB and most other profiles of photos.
    """
    exact_transform = functools.partial(_transform_colors, source=source, target=target)
    if source[0] != "RGB" or target[0] != "RGB":
        return exact_transform
    linear: _ColorSpace = "RGB", imagecodecs.cms_profile("rgb", whitepoint=_D65, primaries=WIDE_PRIMARIES[9], gamma=1)
    ramp = np.linspace(0, 1, 2**16, dtype=np.float32)[None, :, None].repeat(3, 2)
    decoding_table = _transform_colors(ramp, source, linear)[0, :, 1].copy()
    encoding_table = _transform_colors(ramp * ramp, linear, target)[0, :, 1].copy()  # finer near black
    source_primaries, target_primaries = (
        _transform_colors(np.eye(3, dtype=np.float32)[None], space, linear)[0] for space in (source, target)
    )
    matrix = source_primaries @ np.linalg.pinv(target_primaries)

    def transform_with_tables(values: np.ndarray) -> np.ndarray:
        mixed = decoding_table.take(from_unit_range(values, _UINT16)) @ matrix
        return encoding_table.take(from_unit_range(np.sqrt(mixed.clip(0, 1, out=mixed), out=mixed), _UINT16))

    samples = np.random.default_rng(0).integers(0, 256, (32, 32, 3)).astype(np.float32) / 255
    error = np.abs(transform_with_tables(samples) - exact_transform(samples).clip(0, 1)).max()
    return transform_with_tables if error < _MAX_TABLE_ERROR else exact_transform


def _convert_to_srgb(values: np.ndarray, color_mode: ColorMode, profile: bytes | None) -> np.ndarray:
    if profile:
        return _build_transform((color_mode, profile), ("RGB", build_profile()))(values)
    if color_mode == "CMYK":
        return (1 - values[..., :3]) * (1 - values[..., 3:])
    return np.broadcast_to(values, (*values.shape[:2], 3))


def _convert_from_srgb(srgb: np.ndarray, color_mode: ColorMode, profile: bytes | None) -> np.ndarray:
    if profile:
        return _build_transform(("RGB", build_profile()), (color_mode, profile))(srgb)
    if color_mode == "CMYK":
        max_channel = srgb.max(2, keepdims=True)
        return np.dstack([(max_channel - srgb) / np.maximum(max_channel, _EPSILON), 1 - max_channel])
    return srgb @ np.array(LUMA_WEIGHTS, np.float32)[:, None] if color_mode == "L" else srgb


@functools.lru_cache(8)
def get_effective_profile(color_mode: ColorMode, profile: bytes | None) -> bytes | None:
    """Return `profile`, or None if it is equivalent to sRGB or invalid. Viewers ignore an invalid profile too."""
    if not profile:
        return None
    samples = np.random.default_rng(0).random((16, 16, len(color_mode)), np.float32)
    try:
        srgb = _transform_colors(samples, (color_mode, profile), ("RGB", build_profile()))
        _transform_colors(srgb, ("RGB", build_profile()), (color_mode, profile))
    except imagecodecs.CmsError:
        return None
    return profile if np.abs(srgb - _convert_to_srgb(samples, color_mode, None)).mean() > 0.25 / 255 else None


def _get_alpha(image: DecodedImage, rows: slice) -> np.ndarray:
    return np.maximum(to_unit_range(image.alpha[rows, :, :1]), _EPSILON)


def _unpremultiply(image: DecodedImage, rows: slice) -> np.ndarray:
    values = to_unit_range(image.color[rows])
    return (values / _get_alpha(image, rows)).clip(0, 1) if image.premultiplied else values


def get_intermediate_dtype(pixels: np.ndarray) -> np.dtype:
    """Return the smallest dtype that stores an intermediate result without visible quantization."""
    return np.dtype(np.float32 if pixels.dtype.kind == "f" else np.uint16)


def to_srgb(image: DecodedImage) -> np.ndarray:
    """Return (H, W, 3) sRGB pixels, as a read-only view if `image` is already sRGB."""
    shape, profile = (*image.pixels.shape[:2], 3), get_effective_profile(image.color_mode, image.profile)
    if not (profile or image.premultiplied or image.color_mode == "CMYK"):
        return np.broadcast_to(image.color, shape)
    srgb = np.empty(shape, get_intermediate_dtype(image.pixels))
    for rows in iterate_row_slices(srgb):
        srgb[rows] = from_unit_range(
            _convert_to_srgb(_unpremultiply(image, rows), image.color_mode, profile), srgb.dtype
        )
    return srgb


def apply_srgb_edit(
    image: ImageT, before: np.ndarray, after: np.ndarray, strength: float = 1, gamut_weight: float = 1
) -> ImageT:
    """Apply the sRGB edit from `before` to `after`, keeping the color space, dtype, alpha and metadata of `image`.

    `gamut_weight` scales the component outside the sRGB gamut, which the edit does not include.
    """
    pixels = np.empty(image.pixels.shape, image.pixels.dtype)
    profile = get_effective_profile(image.color_mode, image.profile)
    pixels[..., len(image.color_mode) :] = image.alpha
    for rows in iterate_row_slices(pixels):
        values = _convert_from_srgb(to_unit_range(after[rows]), image.color_mode, profile)
        if profile and image.color_mode == "RGB":  # restore the component outside the sRGB gamut
            original_srgb = to_unit_range(before[rows])
            is_limit = (original_srgb == 0) | (original_srgb == 1)
            if (clipped := is_limit[..., 0] | is_limit[..., 1] | is_limit[..., 2]).any():  # `any(2)` is slow
                values[clipped] += gamut_weight * (
                    _unpremultiply(image, rows)[clipped]
                    - _convert_from_srgb(original_srgb[clipped][None], "RGB", profile)[0]
                )
        if image.premultiplied:
            values = values.clip(0, 1) * _get_alpha(image, rows)
        if strength != 1:
            values = strength * values + (1 - strength) * to_unit_range(image.color[rows])
        pixels[rows, :, : len(image.color_mode)] = from_unit_range(values, pixels.dtype)
    return image.replace_fields(pixels=pixels)


def _find_hidden_pixels(image: DecodedImage) -> np.ndarray | None:
    """Return an (H, W) mask, or None if it is empty."""
    opacity = image.get_opacity()
    return None if opacity is None or opacity.min() > 0 else opacity <= 0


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


def apply_visible_edit(
    image: ImageT, before: np.ndarray, after: np.ndarray, strength: float = 1, gamut_weight: float = 1
) -> ImageT:
    """Return `apply_srgb_edit` of the visible pixels. `before` is from `to_visible_srgb`."""
    is_srgb = image.color_mode == "RGB" and not (image.premultiplied or get_effective_profile("RGB", image.profile))
    if is_srgb and strength == 1 and after.dtype == image.pixels.dtype:  # needs no conversion to float
        result = image.replace_fields(pixels=np.concatenate([after, image.alpha], 2))
    else:
        result = apply_srgb_edit(image, before, after, strength, gamut_weight)
    if (is_hidden := _find_hidden_pixels(image)) is not None:
        np.copyto(result.pixels, image.pixels, where=is_hidden[..., None])
    return result
