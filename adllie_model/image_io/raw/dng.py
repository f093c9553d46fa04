"""The DNG tags and data that LibRaw ignores or misreads. Each is applied, refused, or named as ignored."""

import functools
import io
import struct
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags

from adllie_arch.errors import UserError, summarize_error
from adllie_model.image_io.metadata import PARSE_ERRORS
from adllie_model.image_io.raw.tags import RAW_PHOTOMETRICS, RawTags

_Tag = ExifTags.Base
_CFA_PATTERN, _LOSSY_JPEG = 33422, 34892
# Tags whose only supported value is 1.
_LAYOUT_TAGS = {50711: "CFALayout", 50974: "SubTileBlockSize", 50975: "RowInterleave", 52547: "ColumnInterleave"}
# The camera maker's or the user's rendering, which development replaces with its own: (name, neutral values).
_RENDERING_TAGS = {
    50879: ("ColorimetricReference", [0]),
    50938: ("ProfileHueSatMap", []),
    50940: ("ProfileToneCurve", [0, 0, 1, 1]),
    50982: ("ProfileLookTable", []),
    51109: ("BaselineExposureOffset", [0]),
    51125: ("DefaultUserCrop", [0, 0, 1, 1]),
    52525: ("ProfileGainTableMap", []),
    52543: ("RGBTables", []),
    52544: ("ProfileGainTableMap2", []),
}
_OPCODE_LISTS = {1: _Tag.OpcodeList1, 2: _Tag.OpcodeList2, 3: _Tag.OpcodeList3}
_VIGNETTE, _POLYNOMIAL, _GAIN_MAP, _OPTIONAL_FLAG = 3, 8, 9, 1
# Without these corrections the levels are still right, so they may be ignored.
_MINOR_OPCODES = {1: "lens distortion", 2: "lens distortion", 4: "bad pixel", 5: "bad pixel", 14: "lens distortion"}
_VIGNETTE_GRID_SIZE = 129
_REMEDY = "develop it to a TIFF with a raw converter"
_MAX_GAIN_MAPS = 36  # one per position of an X-Trans pattern; phones write 4
_OPCODE_HEADER = struct.Struct(">4I")  # identifier, version, flags, byte count
_GAIN_MAP_HEADER = struct.Struct(">10I4dI")
FLOAT_BLACK_LEVEL, FLOAT_WHITE_LEVEL = 1024, 65535  # the black level leaves room for negative noise


class _Axis(NamedTuple):
    """The pixels that a map covers along one axis of the active area, and its grid as fractions of that axis."""

    start: int
    stop: int
    pitch: int
    origin: float
    spacing: float


class GainMap(NamedTuple):
    rows: _Axis
    columns: _Axis
    planes: range
    gains: np.ndarray  # (grid rows, grid columns, map planes)


def _parse_gain_map(block: bytes) -> GainMap:
    top, left, bottom, right, plane, plane_count, *fields = _GAIN_MAP_HEADER.unpack_from(block)
    row_pitch, column_pitch, row_count, column_count, *grid, map_plane_count = fields
    row_spacing, column_spacing, row_origin, column_origin = grid
    gains = np.frombuffer(block, ">f4", offset=_GAIN_MAP_HEADER.size).reshape(row_count, column_count, map_plane_count)
    if not (row_pitch and column_pitch and np.isfinite(grid).all()):
        raise ValueError("invalid pitch or grid")
    return GainMap(
        _Axis(top, bottom, row_pitch, row_origin, row_spacing),
        _Axis(left, right, column_pitch, column_origin, column_spacing),
        range(plane, plane + plane_count),
        gains.astype(np.float32),
    )


def _parse_vignette(block: bytes, size: tuple[int, ...]) -> GainMap:
    """Sample FixVignetteRadial's polynomial in the squared distance from its centre, which is 1 at the far corner."""
    *coefficients, center_x, center_y = struct.unpack(">7d", block)
    grid = np.linspace(0, 1, _VIGNETTE_GRID_SIZE)
    squares = ((grid[:, None] - center_y) * size[0]) ** 2 + ((grid - center_x) * size[1]) ** 2
    gains = np.polyval([*coefficients[::-1], 1], squares / squares.max())
    rows, columns = (_Axis(0, length, 1, 0, grid[1]) for length in size[:2])
    return GainMap(rows, columns, range(3), gains[..., None].astype(np.float32))


def parse_opcodes(tags: RawTags, number: int, size: tuple[int, ...] | None) -> tuple[list[GainMap], list[str]]:
    """Return the lens shading of OpcodeList`number` for an image of `size`, and the names of the ignored opcodes.

    List 2 applies before demosaicing, and list 3 after it. With a `size` of None, shading is ignored too.
    """
    opcodes, offset, gain_maps, ignored = tags.main.get(_OPCODE_LISTS[number], b""), 4, [], []
    is_lossy = tags.main.get(_Tag.Compression) == _LOSSY_JPEG
    try:
        for _ in range(int.from_bytes(opcodes[:4], "big")):
            opcode, _, flags, byte_count = _OPCODE_HEADER.unpack_from(opcodes, offset)
            offset += _OPCODE_HEADER.size + byte_count
            block, is_shading = opcodes[offset - byte_count : offset], opcode in (_VIGNETTE, _GAIN_MAP)
            if is_shading and size:
                gain_maps.append(_parse_gain_map(block) if opcode == _GAIN_MAP else _parse_vignette(block, size))
                gains = gain_maps[-1].gains
                if len(gain_maps) > _MAX_GAIN_MAPS or not 0 <= gains.min() <= gains.max() < np.inf:
                    raise ValueError(f"an invalid gain, or over {_MAX_GAIN_MAPS} gain maps")
            elif (opcode, number, is_lossy) == (_POLYNOMIAL, 2, True):
                continue  # LibRaw applies it
            elif is_shading or opcode in _MINOR_OPCODES:
                ignored.append(f"{_MINOR_OPCODES.get(opcode, 'lens shading')} correction")
            elif flags & _OPTIONAL_FLAG:
                ignored.append(f"optional opcode {opcode}")
            else:
                raise UserError(f"opcode {opcode} of its OpcodeList{number} is not supported; {_REMEDY}")
    except UserError:
        raise
    except (struct.error, ValueError, TypeError) as error:
        raise UserError(f"its OpcodeList{number} is damaged ({error}); check the file") from error
    return gain_maps, ignored


def check_layout(tags: RawTags) -> None:
    """Raise UserError for a sensor layout that LibRaw would read as another."""
    for tag, name in _LAYOUT_TAGS.items():
        if (tags.get_numbers(tag) != 1).any():
            raise UserError(f"its {name} tag is not supported; {_REMEDY}")
    colors = tags.get_numbers(_CFA_PATTERN)
    is_bayer = colors.size == 4 and not {colors[0], colors[3]} & {colors[1], colors[2]}
    is_x_trans = colors.size == 36 and (colors == 1).sum() == 20
    if np.unique(colors).size > 1 and not (is_bayer or is_x_trans):
        raise UserError(f"its CFAPattern is neither Bayer nor X-Trans, as in a quad Bayer sensor; {_REMEDY}")


def list_rendering_tags(tags: RawTags) -> list[str]:
    """Return the names of the tags that would change the look of the developed image, and are not applied."""
    present = {tag: entry for tag, entry in _RENDERING_TAGS.items() if tag in tags.main}
    return [name for tag, (name, neutral) in present.items() if not np.array_equal(tags.get_numbers(tag), neutral)]


def get_origin(tags: RawTags, row: int, column: int) -> tuple[int, int]:
    """Return the position in the ActiveArea of a stored pixel."""
    area = tags.get_numbers(_Tag.ActiveArea)
    top, left = map(int, area[:2]) if area.size == 4 else (0, 0)
    return row - top, column - left


def read_black_terms(tags: RawTags, origin: tuple[int, int]) -> list[np.ndarray]:
    """Return BlackLevel and any deltas as (rows, columns, planes) tiles from `origin` in the active area."""
    levels, repeat_shape = map(tags.get_numbers, (_Tag.BlackLevel, _Tag.BlackLevelRepeatDim))
    shape = repeat_shape.astype(int) if repeat_shape.size == 2 and repeat_shape.min() >= 1 else np.ones(2, int)
    is_tile = levels.size in (shape.prod(), shape.prod() * int(tags.get_numbers(_Tag.SamplesPerPixel).sum() or 1))
    terms = [
        levels.reshape(*shape, -1) if is_tile else np.full((1, 1, 1), levels.mean() if levels.size else 0),
        tags.get_numbers(_Tag.BlackLevelDeltaV)[:, None, None],
        tags.get_numbers(_Tag.BlackLevelDeltaH)[None, :, None],
    ]
    return [np.roll(term, np.negative(origin), (0, 1)) for term in terms if term.size]


def _resample_axis(gains: np.ndarray, axis: _Axis, first: int, count: int, length: int) -> tuple[slice, np.ndarray]:
    """Return which of `count` pixels from index `first` the map covers, and `gains` at them, along its first axis."""
    skipped_count = max(axis.start - first, (axis.start - first) % axis.pitch)
    covered = slice(skipped_count, max(min(axis.stop - first, count), 0), axis.pitch)
    fractions = (first + np.arange(count)[covered] + 0.5) / length
    positions = ((fractions - axis.origin) / (axis.spacing or 1)).clip(0, len(gains) - 1).astype(np.float32)
    lower, weights = positions.astype(int), (positions % 1)[:, None]
    return covered, gains[lower] * (1 - weights) + gains[np.minimum(lower + 1, len(gains) - 1)] * weights


def apply_gain_map(strip: np.ndarray, gain_map: GainMap, origin: tuple[int, int], size: tuple[int, ...]) -> None:
    """Multiply in place a (H, W, C) float `strip`, whose (top, left) is `origin` in an active area of `size`."""
    for map_plane, plane in enumerate(range(gain_map.planes.start, min(gain_map.planes.stop, strip.shape[2]))):
        gains = gain_map.gains[..., min(map_plane, gain_map.gains.shape[2] - 1)]
        rows, gains = _resample_axis(gains, gain_map.rows, origin[0], strip.shape[0], size[0])
        columns, gains = _resample_axis(gains.T, gain_map.columns, origin[1], strip.shape[1], size[1])
        strip[rows, columns, plane] *= gains.T


def sum_tiles(tiles: list[np.ndarray], shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """Return the float32 sum of (rows, columns, planes) `tiles`, each repeated over `rows` of an image of `shape`."""
    row_indices, column_indices = np.arange(shape[0])[rows], np.arange(shape[1])
    terms = (tile.astype(np.float32)[:, column_indices % tile.shape[1]][row_indices % len(tile)] for tile in tiles)
    return functools.reduce(np.add, terms)


def is_float_dng(tags: RawTags) -> bool:
    return tags.is_dng and tifffile.SAMPLEFORMAT.IEEEFP in tags.get_numbers(_Tag.SampleFormat)


def _decode_float_values(content: bytes, size: tuple[int, ...]) -> np.ndarray:
    """Return (H, W, C) for the page whose (H, W) is `size`, which the caller has checked against the pixel limit."""
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        for page in (tiff.pages.first, *(tiff.pages.first.pages or ())):
            assert isinstance(page, tifffile.TiffPage)
            if page.photometric in RAW_PHOTOMETRICS and page.shape in (size, (*size, 3)):
                return np.atleast_3d(page.asarray()).astype(np.float32, copy=False)
    raise ValueError("no page has the sensor's size")


def load_float_values(content: bytes, tags: RawTags, output: np.ndarray) -> None:
    """Overwrite LibRaw's uint16 `output` with the values, scaled to FLOAT_BLACK_LEVEL and FLOAT_WHITE_LEVEL.

    LibRaw rounds them to 14 bits, and misreads Deflate without a predictor, and half floats without a WhiteLevel.
    """
    try:
        values = np.nan_to_num(_decode_float_values(content, output.shape[:2]), copy=False, posinf=0, neginf=0)
    except (*PARSE_ERRORS, RuntimeError) as error:
        raise UserError(f"its floating-point data is damaged ({summarize_error(error)}); copy it again") from error
    black_terms = read_black_terms(tags, get_origin(tags, 0, 0))
    black_level = float(sum(term.mean() for term in black_terms))
    white_level = max(float(values.max()), *tags.get_numbers(_Tag.WhiteLevel), 1)  # an HDR merge may exceed its tag
    if white_level <= black_level:
        raise UserError(f"its black level is not below its white level, {white_level:g}; check the file")
    values -= sum_tiles(black_terms, values.shape, slice(None))
    values *= (FLOAT_WHITE_LEVEL - FLOAT_BLACK_LEVEL) / (white_level - black_level)
    values += FLOAT_BLACK_LEVEL + 0.5  # the assignment truncates
    np.atleast_3d(output)[..., : values.shape[2]] = values.clip(1, FLOAT_WHITE_LEVEL, out=values)
