"""Writes DNG files, with the structure that cameras use: a preview in IFD0, and the sensor's values in a SubIFD."""

import struct

import numpy as np
from PIL import ExifTags, TiffTags
from PIL.TiffImagePlugin import IFDRational, ImageFileDirectory_v2

Tag = ExifTags.Base
RGGB = np.array([[0, 1], [1, 2]])
X_TRANS = np.array(
    [["RGB".index(name) for name in row] for row in ["GGRGGB", "GGBGGR", "BRGRBG", "GGBGGR", "GGRGGB", "RBGBRG"]]
)
CAMERA_TO_SRGB = np.array([[1.7, -0.6, -0.1], [-0.2, 1.5, -0.3], [0.05, -0.55, 1.5]])
_SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_CFA, _LINEAR_RAW, _D65 = 32803, 34892, 21
_CFA_PATTERN_TAG = 33422  # the name in Pillow is that of another tag


def to_rationals(values, tiff_type=TiffTags.RATIONAL):
    """Return the (type, value) of a tag, as the `*_tags` of `write_dng` take it."""
    return tiff_type, tuple(IFDRational(round(value * 10_000), 10_000) for value in np.ravel(values))


def to_integers(values, tiff_type=TiffTags.SHORT):
    return tiff_type, tuple(int(value) for value in np.ravel(values))


def expose_sensor(scene, pattern=RGGB, black_level=512, neutral=(0.5, 1, 0.625)):
    """Return the noise-free `values` of `write_dng` for (H, W, 3) linear sRGB. A `pattern` of None keeps 3 channels."""
    values = scene @ np.linalg.inv(CAMERA_TO_SRGB).T * neutral * (16383 - black_level) + black_level
    if pattern is None:
        return values
    rows, columns = np.indices(scene.shape[:2])
    return values[rows, columns, pattern[rows % len(pattern), columns % len(pattern)]]


def _append_block(content, block):
    content += bytes(len(content) % 2)
    offset = len(content)
    content += block
    return offset


def _append_directory(content, tags, group=None):
    """Return the offset. A value is (type, value), or anything whose type Pillow knows."""
    directory = ImageFileDirectory_v2(prefix=b"II", group=group)
    for tag, value in tags.items():
        if isinstance(value, tuple):
            directory.tagtype[tag], value = value
        directory[tag] = value
    content += bytes(len(content) % 2)
    return _append_block(content, directory.tobytes(len(content)))


def _append_image(content, pixels, tags):
    """Pillow takes StripOffsets as relative to the end of the directory, so the pixels follow it."""
    layout = {
        Tag.ImageWidth: pixels.shape[1],
        Tag.ImageLength: pixels.shape[0],
        Tag.BitsPerSample: to_integers([8 * pixels.itemsize] * pixels.shape[2]),
        Tag.SamplesPerPixel: pixels.shape[2],
        Tag.Compression: 1,
        Tag.RowsPerStrip: pixels.shape[0],
        Tag.StripOffsets: 0,
        Tag.StripByteCounts: pixels.nbytes,
    }
    offset = _append_directory(content, layout | tags)
    content += pixels.tobytes()
    return offset


def write_dng(
    path,
    values,
    *,
    pattern=RGGB,
    black_level=512,
    white_level=16383,
    camera_to_srgb=CAMERA_TO_SRGB,
    as_shot_neutral=(0.5, 1, 0.625),
    iso=800,
    exposure_time=0.02,
    model="Model 1",
    noise_profile=None,
    main_tags=None,
    raw_tags=None,
    exif_tags=None,
    gps_tags=None,
):
    """Write `values`, rounded and clipped to [0, white_level], and return `path`. LibRaw needs sides of 22 or more.

    `values` is an (H, W) mosaic of `pattern` (0 is red, 1 green, 2 blue), (H, W) monochrome if `pattern` is None, or
    (H, W, 3) demosaiced. `black_level` is a number or has the shape of `pattern`. Each row of `camera_to_srgb` sums
    to 1. `noise_profile` is (S, O), or one pair per color. A tag whose argument is None is omitted.
    """
    pixels = np.atleast_3d(np.rint(values).clip(0, white_level).astype("<u2"))
    is_mosaic = pattern is not None and pixels.shape[2] == 1
    raw = {
        Tag.NewSubfileType: 0,
        Tag.PhotometricInterpretation: _CFA if is_mosaic else _LINEAR_RAW,
        Tag.BlackLevelRepeatDim: to_integers(np.shape(black_level) or (1, 1)),
        Tag.BlackLevel: to_rationals(np.repeat(black_level, pixels.shape[2])),
        Tag.WhiteLevel: to_integers([white_level] * pixels.shape[2]),
    }
    if is_mosaic:
        raw[Tag.CFARepeatPatternDim] = to_integers(np.shape(pattern))
        raw[_CFA_PATTERN_TAG] = TiffTags.BYTE, np.asarray(pattern, np.uint8).tobytes()
    if noise_profile is not None:
        raw[Tag.NoiseProfile] = TiffTags.DOUBLE, tuple(map(float, np.ravel(noise_profile)))
    main = {
        Tag.NewSubfileType: 1,
        Tag.PhotometricInterpretation: 2,
        Tag.Make: "Test",
        Tag.Model: model,
        Tag.DNGVersion: (TiffTags.BYTE, b"\1\4\0\0"),
        Tag.UniqueCameraModel: f"Test {model}",
    }
    if is_mosaic or pixels.shape[2] == 3:
        xyz_to_camera = np.diag([0.5, 1, 0.7]) @ np.linalg.inv(_SRGB_TO_XYZ @ camera_to_srgb)
        main[Tag.ColorMatrix1] = to_rationals(xyz_to_camera, TiffTags.SIGNED_RATIONAL)
        main[Tag.CalibrationIlluminant1] = _D65
        if as_shot_neutral is not None:
            main[Tag.AsShotNeutral] = to_rationals(as_shot_neutral)
    exif = {Tag.ExposureTime: to_rationals(exposure_time)} | ({Tag.ISOSpeedRatings: to_integers(iso)} if iso else {})

    content = bytearray(b"II*\0\0\0\0\0")
    offsets = {
        Tag.SubIFDs: _append_image(content, pixels, raw | (raw_tags or {})),
        Tag.ExifOffset: _append_directory(content, exif | (exif_tags or {}), Tag.ExifOffset),
    }
    if gps_tags:
        offsets[Tag.GPSInfo] = _append_directory(content, gps_tags, Tag.GPSInfo)
    main |= {tag: to_integers(offset, TiffTags.LONG) for tag, offset in offsets.items()} | (main_tags or {})
    struct.pack_into("<I", content, 4, _append_image(content, np.full((4, 4, 3), 77, np.uint8), main))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
