"""Raw development: color, shadows, highlights and geometry."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, TiffTags

from adllie_arch.errors import UserError
from adllie_model.image_io.images import decode_image
from adllie_model.image_io.photo import read_photo
from adllie_model.image_io.raw.development import restore_clipped_noise
from adllie_model.image_io.raw.hot_pixels import remove_hot_pixels
from adllie_model.image_io.raw.sensor import read_sensor_image
from adllie_model.srgb import apply_soft_gain, decode_srgb, encode_srgb
from tests.image_io.dng import CAMERA_TO_SRGB, RGGB, X_TRANS, Tag, expose_sensor, to_integers, to_rationals, write_dng

pytest.importorskip("rawpy")
COLOR = np.array([0.3, 0.15, 0.05])
PATTERNS = {"RGGB": RGGB, "BGGR": 2 - RGGB, "GRBG": RGGB[:, ::-1], "GBRG": RGGB[::-1], "X-Trans": X_TRANS}


def fill_scene(color, height=48, width=60):
    return np.broadcast_to(color, (height, width, 3))


def read_linear(path, gain=2):
    """Return the developed pixels as linear sRGB at the sensor's exposure."""
    return apply_soft_gain(decode_srgb(read_photo(path).pixels / 65535), 1 / gain)


def build_gain_map(area, gains, pitch=2, plane_count=1):
    """Return an opcode whose grid spans the image. `area` is (top, left, bottom, right)."""
    gains = np.asarray(gains, ">f4")
    spacing = [1 / max(count - 1, 1) for count in gains.shape]
    block = struct.pack(">10I4dI", *area, 0, plane_count, pitch, pitch, *gains.shape, *spacing, 0, 0, 1)
    return build_opcode(9, block + gains.tobytes())


def build_opcode(identifier, block=b"", flags=0):
    return struct.pack(">4I", identifier, 0x01030000, flags, len(block)) + block


def build_opcode_tags(*opcodes, tag=Tag.OpcodeList2):
    return {tag: (TiffTags.UNDEFINED, struct.pack(">I", len(opcodes)) + b"".join(opcodes))}


@pytest.mark.parametrize("name", [*PATTERNS, "linear"])
def test_white_balance_and_matrix_recover_scene_color(tmp_path, name):
    pattern = PATTERNS.get(name)
    values = expose_sensor(fill_scene(COLOR, 618, 900), pattern)  # several strips
    tags = {Tag.ActiveArea: to_integers([18, 12, 618, 900])}
    linear = read_linear(write_dng(tmp_path / "a.dng", values, pattern=pattern, raw_tags=tags))
    np.testing.assert_allclose(linear[1:], fill_scene(COLOR, 599, 888), atol=5e-4)  # X-Trans lacks a corner pixel


@given(
    color=st.tuples(*[st.floats(0.05, 0.45)] * 3),
    neutral=st.tuples(st.floats(0.3, 1.2), st.just(1), st.floats(0.3, 1.2)),
    black_level=st.integers(0, 2048),
)
def test_color_does_not_depend_on_illuminant_or_black_level(tmp_path_factory, color, neutral, black_level):
    values = expose_sensor(fill_scene(np.array(color) / max(neutral)), black_level=black_level, neutral=neutral)
    path = write_dng(tmp_path_factory.mktemp("dng") / "a.dng", values, black_level=black_level, as_shot_neutral=neutral)
    np.testing.assert_allclose(read_linear(path), fill_scene(color), atol=1e-3)


@given(value=st.floats(0, 1), first=st.floats(0.05, 20), second=st.floats(0.05, 20))
def test_curves_are_invertible_and_gains_compose(value, first, second):
    linear = np.array([0, value, 1])
    np.testing.assert_allclose(decode_srgb(encode_srgb(linear)), linear, atol=1e-7)
    composed = apply_soft_gain(apply_soft_gain(linear, first), second)
    np.testing.assert_allclose(composed, apply_soft_gain(linear, first * second), atol=1e-9)
    np.testing.assert_allclose(composed[[0, 2]], [0, 1])


def test_missing_white_balance_is_daylight(tmp_path):
    values = expose_sensor(fill_scene(COLOR), neutral=(0.5, 1, 0.7))
    path = write_dng(tmp_path / "a.dng", values, as_shot_neutral=None)
    np.testing.assert_allclose(read_linear(path), fill_scene(COLOR), atol=1e-3)


@pytest.mark.parametrize("white_level", [1023, 16383, 65535])
def test_monochrome_keeps_every_shadow_level(tmp_path, white_level):
    levels = np.arange(24 * 32).reshape(24, 32)
    path = write_dng(tmp_path / "a.dng", 64 + levels, pattern=None, black_level=64, white_level=white_level)
    assert read_photo(path).color_mode == "L"
    assert (np.diff(read_photo(path).pixels.ravel().astype(int)) > 0).all()
    np.testing.assert_allclose(read_linear(path)[..., 0] * (white_level - 64), levels, atol=0.6)


def test_16_bit_mosaic_keeps_every_shadow_level(tmp_path):
    levels = np.arange(40).repeat(8)
    options = {"white_level": 65535, "as_shot_neutral": (1, 1, 1)}
    pixels = read_photo(write_dng(tmp_path / "a.dng", np.tile(512 + levels, (24, 1)), **options)).pixels
    assert (np.diff(pixels[12, 4::8].astype(int), axis=0) > 0).all()


def test_noise_below_black_is_kept_until_after_the_matrix(tmp_path):
    values = expose_sensor(fill_scene(0.002, 96, 96)) + np.random.default_rng(0).normal(0, 30, (96, 96))
    offset = expose_sensor(fill_scene(0.1, 96, 96)) - 512  # the same noise, where nothing can be clipped
    expected = (read_linear(write_dng(tmp_path / "bright.dng", values + offset)) - 0.1).clip(0)
    actual = read_linear(write_dng(tmp_path / "dark.dng", values))
    np.testing.assert_allclose(actual.mean((0, 1)), expected.mean((0, 1)), rtol=0.04)


@pytest.mark.parametrize("level", [0, 2, 6])
def test_noise_clipped_by_the_camera_is_unbiased(tmp_path, level):
    values = np.random.default_rng(0).normal(level, 6, (180, 180))
    values[:30] = 3000  # a lit area must not count as noise
    path = write_dng(tmp_path / "a.dng", values, black_level=0, white_level=4095)
    clipped = read_sensor_image(path)
    assert clipped.values[50:].mean() > level + 0.4
    sensor = restore_clipped_noise(clipped)
    restored = (sensor.values - sensor.black_levels[0]) / (sensor.white_level - sensor.black_levels[0]) * 4095
    assert restored[50:].mean() == pytest.approx(level, abs=0.15)
    np.testing.assert_allclose(restored[:30], 3000)
    # Clipping would leave green darker than in a file that keeps the noise, and red and blue brighter.
    expected = read_linear(write_dng(tmp_path / "b.dng", values + 64, black_level=64, white_level=4095 + 64))
    np.testing.assert_allclose(read_linear(path)[50:].mean((0, 1)), expected[50:].mean((0, 1)), rtol=0.1)


def test_fractional_black_levels_are_subtracted(tmp_path):
    black_level = np.array([[64.75, 64.25], [64.5, 63.5]])
    path = write_dng(tmp_path / "a.dng", np.full((24, 24), 70), black_level=black_level, white_level=1023)
    np.testing.assert_allclose(read_sensor_image(path).black_levels, [64.75, 64.25, 63.5, 64.5])
    expected = CAMERA_TO_SRGB @ (np.array([5.25, 5.625, 6.5]) / (0.5, 1, 0.625) / 959)
    np.testing.assert_allclose(read_linear(path).mean((0, 1)), expected, rtol=0.01)


@pytest.mark.parametrize("saturation", [16383, 13500])
@pytest.mark.parametrize("exposure", [1.05, 1.7, 10])
def test_saturated_highlights_are_neutral(tmp_path, saturation, exposure):
    values = expose_sensor(fill_scene(exposure)).clip(0, saturation)
    pixels = read_photo(write_dng(tmp_path / "a.dng", values)).pixels.astype(int)
    assert np.ptp(pixels) <= 2
    assert pixels.min() > 0.96 * 65535


@pytest.mark.parametrize(("baseline", "gain"), [(-1, 2), (0.35, 2), (2.5, 8)])
def test_baseline_exposure_sets_the_gain(tmp_path, baseline, gain):
    tags = {Tag.BaselineExposure: to_rationals(baseline, TiffTags.SIGNED_RATIONAL)}
    path = write_dng(tmp_path / "a.dng", expose_sensor(fill_scene(0.01)), main_tags=tags)
    np.testing.assert_allclose(decode_srgb(read_photo(path).pixels / 65535), 0.01 * gain, rtol=0.02)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, orientation):
    values = expose_sensor(np.random.default_rng(0).random((24, 36, 3)) / 3)
    read_photo(write_dng(tmp_path / "stored.dng", values)).save(tmp_path / "stored.bmp")
    expected = Image.open(tmp_path / "stored.bmp")
    expected.getexif()[Tag.Orientation] = orientation
    photo = read_photo(path := write_dng(tmp_path / "a.dng", values, main_tags={Tag.Orientation: orientation}))
    np.testing.assert_allclose(photo.pixels / 257, ImageOps.exif_transpose(expected), atol=0.51)
    photo.save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif"), photo)
    np.testing.assert_array_equal(decode_image(path.read_bytes(), path), photo)


@pytest.mark.parametrize("margin", [4, 5])
def test_margins_and_default_crop_are_removed(tmp_path, margin):
    scene = np.array(fill_scene(COLOR))
    scene[20:30, 30:40] /= 4
    black_level = np.array([[512.75, 500.25], [520.5, 490.5]])
    values = expose_sensor(scene) - 512 + np.tile(black_level, (24, 30))
    tags = {
        Tag.ActiveArea: to_integers([margin, margin, margin + 48, margin + 60]),
        Tag.DefaultCropOrigin: to_integers([6 + margin % 2, 2 + margin % 2]),
        Tag.DefaultCropSize: to_integers([50, 42]),
    }
    linear = read_linear(write_dng(tmp_path / "a.dng", np.pad(values, margin), black_level=black_level, raw_tags=tags))
    assert linear.shape == (42, 50, 3)
    np.testing.assert_allclose(linear[:12], fill_scene(COLOR, 12, 50), atol=1e-3)
    np.testing.assert_array_equal(linear[..., 1] < 0.1, scene[margin % 2 :, margin % 2 :][2:44, 6:56, 1] < 0.1)


def test_gain_maps_correct_lens_shading(tmp_path):
    height, width = 700, 802  # several strips, the second of which starts at an odd row
    rows, columns = (np.mgrid[:height, :width] + 0.5) / np.reshape([height, width], (2, 1, 1))
    falloff, opcodes = np.ones((height, width)), []
    for index, (top, left) in enumerate(np.ndindex(2, 2)):
        falloff[top::2, left::2] = (1 + index * rows + columns / 2)[top::2, left::2]
        opcodes.append(build_gain_map((top, left, height, width), [[1, 1.25, 1.5], np.array([1, 1.25, 1.5]) + index]))
    values = (expose_sensor(fill_scene(COLOR, height, width)) - 512) / falloff + 512
    path = write_dng(tmp_path / "a.dng", values, raw_tags=build_opcode_tags(*opcodes))
    np.testing.assert_allclose(read_linear(path), fill_scene(COLOR, height, width), atol=1e-3)


@pytest.mark.parametrize(
    "opcodes",
    [
        [build_gain_map((0, 0, 24, 24), [[1, 2]])[:-4]],
        [build_gain_map((0, 0, 24, 24), [[np.nan]])],
        [build_gain_map((0, 0, 24, 24), [[1]], pitch=0)],
        [build_gain_map((0, 0, 24, 24), [[1]])] * 37,
    ],
)
def test_invalid_gain_maps_are_refused(tmp_path, opcodes):
    path = write_dng(tmp_path / "a.dng", np.full((24, 24), 900), raw_tags=build_opcode_tags(*opcodes))
    with pytest.raises(UserError, match="OpcodeList2 is damaged"):
        read_photo(path)


def test_file_without_color_matrix_is_developed_by_libraw(tmp_path):
    tags = {Tag.ColorMatrix1: to_rationals(np.zeros(9), TiffTags.SIGNED_RATIONAL)}
    path = write_dng(tmp_path / "a.dng", expose_sensor(fill_scene(0.2)), main_tags=tags)
    assert read_sensor_image(path).camera_to_srgb is None
    np.testing.assert_allclose(read_linear(path), 0.2, atol=1e-3)


@pytest.mark.parametrize("kind", ["map", "radial"])
def test_shading_after_demosaicing_is_corrected_inside_the_crop(tmp_path, kind):
    rows, columns = np.mgrid[:120, :160] + 0.5
    if kind == "map":
        falloff = 1 + rows / 120 + columns / 320
        opcode = build_gain_map((0, 0, 120, 160), [[1, 1.5], [2, 2.5]], pitch=1, plane_count=3)
    else:
        squares = ((rows - 60) ** 2 + (columns - 40) ** 2) / (60**2 + 120**2)
        falloff, opcode = 1 + squares + squares**2 / 2, build_opcode(3, struct.pack(">7d", 1, 0.5, 0, 0, 0, 0.25, 0.5))
    tags = build_opcode_tags(opcode, tag=Tag.OpcodeList3)
    tags |= {Tag.DefaultCropOrigin: to_integers([30, 20]), Tag.DefaultCropSize: to_integers([120, 90])}
    path = write_dng(tmp_path / "a.dng", expose_sensor(COLOR / falloff[..., None]), raw_tags=tags)
    np.testing.assert_allclose(read_linear(path), fill_scene(COLOR, 90, 120), atol=1e-3)


@pytest.mark.parametrize(("origin", "size"), [((0, 8), (60, 40)), (None, (50, 30)), ((10, 0), (50, 48))])
def test_default_crop_may_reach_an_edge(tmp_path, origin, size):
    values = expose_sensor(np.random.default_rng(0).random((48, 60, 3)) / 3)
    tags = {Tag.DefaultCropSize: to_integers(size)} | ({Tag.DefaultCropOrigin: to_integers(origin)} if origin else {})
    left, top = origin or (0, 0)
    expected = read_linear(write_dng(tmp_path / "a.dng", values))[top:, left:][: size[1], : size[0]]
    np.testing.assert_array_equal(read_linear(write_dng(tmp_path / "b.dng", values, raw_tags=tags)), expected)


def test_black_level_varies_by_row_column_and_tile(tmp_path):
    by_row, by_column = np.linspace(-20, 30, 48), np.linspace(25, -10, 60)
    tile = np.random.default_rng(0).integers(490, 530, (4, 4))
    values = expose_sensor(fill_scene(0.01)) - 512 + np.tile(tile, (12, 15)) + by_row[:, None] + by_column
    tags = {
        Tag.BlackLevelDeltaV: to_rationals(by_row, TiffTags.SIGNED_RATIONAL),
        Tag.BlackLevelDeltaH: to_rationals(by_column, TiffTags.SIGNED_RATIONAL),
    }
    path = write_dng(tmp_path / "a.dng", values, black_level=tile, raw_tags=tags)
    np.testing.assert_allclose(read_linear(path), 0.01, rtol=0.03)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"pattern": np.kron(RGGB, np.ones((2, 2), int))}, "quad Bayer"),
        ({"pattern": np.kron(RGGB, np.ones((3, 3), int))}, "CFAPattern"),
        ({"raw_tags": {Tag.CFALayout: to_integers(2)}}, "CFALayout"),
        ({"raw_tags": {Tag.RowInterleaveFactor: to_integers(2)}}, "RowInterleave"),
        ({"raw_tags": build_opcode_tags(build_opcode(12), tag=Tag.OpcodeList1)}, "opcode 12 of its OpcodeList1"),
    ],
)
def test_unsupported_layout_or_required_opcode_is_refused(tmp_path, options, name):
    with pytest.raises(UserError, match=name):
        read_photo(write_dng(tmp_path / "a.dng", np.full((24, 24), 900), **options))


def test_ignored_opcodes_and_rendering_tags_are_named(tmp_path):
    tags = build_opcode_tags(build_opcode(1), build_opcode(99, flags=1), tag=Tag.OpcodeList3)
    tags |= {Tag.ProfileToneCurve: (TiffTags.FLOAT, (0, 0, 0.5, 0.7, 1, 1)), 51125: to_rationals([0, 0, 1, 1])}
    with pytest.warns(UserWarning, match="its ProfileToneCurve, lens distortion correction, optional opcode 99;"):
        read_photo(write_dng(tmp_path / "a.dng", np.full((24, 24), 900), raw_tags=tags))


@pytest.mark.parametrize("pattern", [RGGB, X_TRANS, None], ids=["Bayer", "X-Trans", "monochrome"])
def test_hot_pixels_are_removed_and_stars_are_kept(tmp_path, pattern):
    generator, scene = np.random.default_rng(0), np.full((200, 200), 0.01)
    rows, columns = np.indices(scene.shape)
    for row, column in 25 * np.argwhere(np.ones((7, 7))) + 20 + generator.uniform(-1, 1, (49, 2)):
        scene += 0.3 * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * 0.6**2))
    values = 512 + 15871 * scene if pattern is None else expose_sensor(scene[..., None].repeat(3, 2), pattern)
    values = np.rint(values + generator.normal(0, 10, scene.shape))
    is_hot = (
        (rows % 25 == 7) & (columns % 25 == 8) & (np.minimum(rows, columns) > 25) & (np.maximum(rows, columns) < 180)
    )
    is_hot[57, 59] = is_hot[82, 60] = True  # beside another, of a different and the same Bayer color
    path = write_dng(tmp_path / "a.dng", values + is_hot * generator.uniform(150, 9000, scene.shape), pattern=pattern)
    remove_hot_pixels(sensor := read_sensor_image(path))
    errors = np.abs(sensor.values - values)
    assert (errors[is_hot] < 50).mean() > 0.93
    assert not errors[scene > 0.02].any()
    assert (errors[~is_hot] > 0).mean() < 1e-3
    if pattern is not X_TRANS:  # LibRaw demosaics it only at larger sizes
        assert read_linear(path)[is_hot].mean() < 0.03
