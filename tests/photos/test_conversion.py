"""The output's format, quality and size, through the command and `Photo.save`."""

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

import adllie
from adllie_model.image_io.color import WIDE_PRIMARIES, apply_srgb_edit, build_profile, to_srgb
from adllie_model.image_io.metadata import parse_tags, serialize_tags
from adllie_model.image_io.photo import Photo, read_photo
from tests.photos.conftest import get_error_lines, make_dark_image, read_files, run_cli, write_photos

Tag = ExifTags.Base
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><a xmlns:exif="e" exif:PixelXDimension="%d"/></x:xmpmeta>'


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_reduced_copy_keeps_orientation_profile_and_metadata(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif")
    shot = {Tag.ExifImageWidth: 96, Tag.ExifImageHeight: 64, Tag.ISOSpeedRatings: 6400}
    exif = serialize_tags({Tag.Orientation: 6, Tag.ExifOffset: shot})
    pixels, profile = make_dark_image(96, 64, dtype=np.uint16), build_profile(WIDE_PRIMARIES[12])
    Photo(pixels, profile=profile, exif=exif, xmp=XMP % 96).save(tmp_path / f"a.{suffix}", max_size=48)
    result = read_photo(tmp_path / f"a.{suffix}")
    assert (result.profile, result.xmp) == (profile, XMP % 48)
    expected_shot = shot | {Tag.ExifImageWidth: 48, Tag.ExifImageHeight: 32}
    assert parse_tags(result.exif).get_ifd(Tag.ExifOffset) == expected_shot
    assert result.pixels.dtype == (np.uint8 if suffix in ("jpg", "webp") else np.uint16)
    expected = pixels.reshape(48, 2, 32, 2, 3).mean((1, 3)) / 65535
    np.testing.assert_allclose(result.pixels / np.iinfo(result.pixels.dtype).max, expected, atol=0.016)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "heic"])
def test_quality_sets_the_size_of_a_lossy_file(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif")
    pixels = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    for quality in (20, 90):
        Photo(pixels, format="webp", encoder_options={"lossless": True}).save(
            tmp_path / f"{quality}.{suffix}", quality=quality
        )
    assert (tmp_path / f"20.{suffix}").stat().st_size < 0.7 * (tmp_path / f"90.{suffix}").stat().st_size


def test_hidden_pixels_are_neither_revealed_nor_resampled(tmp_path):
    pixels = np.full((32, 32, 4), (40, 40, 40, 255), np.uint8)
    pixels[:, 16:] = (255, 0, 0, 0)
    Photo(pixels).save(tmp_path / "a.jpg")
    np.testing.assert_allclose(read_photo(tmp_path / "a.jpg").pixels[0, [0, -1]], [[40] * 3, [255] * 3], atol=1)
    Photo(pixels).save(tmp_path / "a.png", max_size=11)
    result = read_photo(tmp_path / "a.png").pixels
    assert result[0, 5, 3] == pytest.approx(128, abs=2)
    assert (result[result[..., 3] > 0, :3] == 40).all()


def test_wide_primaries_become_a_profile_in_another_format(tmp_path):
    Photo(np.full((8, 8, 3), (200, 100, 50), np.uint8), format="avif", color_codes=(12, 13)).save(tmp_path / "a.png")
    np.testing.assert_allclose(to_srgb(read_photo(tmp_path / "a.png"))[0, 0] / 257, (215, 93, 31), atol=1.5)


@pytest.mark.parametrize("keywords", [{"quality": 0}, {"quality": "high"}, {"max_size": 0}, {"max_size": 2.5}])
def test_invalid_encoding_is_refused(tmp_path, keywords):
    with pytest.raises(adllie.UserError, match=next(iter(keywords))):
        Photo(make_dark_image()).save(tmp_path / "a.jpg", **keywords)


def test_named_file_equals_the_api_result(tmp_path, triple):
    write_photos(tmp_path, "a.png")
    flags = "--weights", triple, "--quality", 70, "--max-size", 13, "--compare"
    run_cli("enhance", tmp_path / "a.png", "-o", tmp_path / "out/b.jpg", *flags)
    adllie.enhance(tmp_path / "a.png", triple).save(tmp_path / "b.jpg", quality=70, max_size=13)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["b.jpg", "b.jpg.compare.jpg"]
    assert (tmp_path / "out/b.jpg").read_bytes() == (tmp_path / "b.jpg").read_bytes()


def test_format_gives_distinct_names_and_the_manifest_records_the_encoding(tmp_path, triple, capsys):
    write_photos(tmp_path / "in", "a.png", "a.JPEG")  # both have PNG content
    arguments = "enhance", tmp_path / "in", "-o", tmp_path / "out", "--weights", triple, "--strength", 0
    run_cli(*arguments, "--format", "jpg", "--max-size", 13)
    files = read_files(tmp_path / "out")
    assert files.keys() == {"a.png.jpg", "a.JPEG"}
    for name in files:
        with Image.open(tmp_path / "out" / name) as image:
            assert (image.format, image.size) == ("JPEG", (13, 9))
    for flags in (("--max-size", 12), ("--max-size", 13, "--quality", 50)):
        assert "--overwrite" in get_error_lines(capsys, *arguments, "--format", "jpg", *flags)[0]
    run_cli(*arguments, "--format", "jpg", "--max-size", 13, "--compare")
    assert [name[-11:] for name in capsys.readouterr().out.split()] == ["compare.jpg"] * 2
    assert read_files(tmp_path / "out").items() > files.items()


@pytest.mark.parametrize(
    "profile", [build_profile(WIDE_PRIMARIES[12]), imagecodecs.cms_profile("adobergb")], ids=["P3", "Adobe RGB"]
)
def test_lookup_tables_match_little_cms_in_shadows_and_round_trip(profile):
    pixels = (np.random.default_rng(0).random((64, 64, 3)) ** 3 * 255).astype(np.uint8)
    photo, options = Photo(pixels, profile=profile), {"colorspace": "rgb", "outcolorspace": "rgb", "intent": 1}
    expected = imagecodecs.cms_transform(pixels / np.float32(255), profile, build_profile(), **options).clip(0, 1)
    np.testing.assert_allclose((srgb := to_srgb(photo)) / 65535, expected, atol=0.05 / 255)
    np.testing.assert_allclose(apply_srgb_edit(photo, srgb, srgb).pixels, pixels, atol=1)


def test_lowest_saturation_gives_grey_outside_the_srgb_gamut():
    pixels = np.tile(np.array([(255, 0, 0), (0, 200, 0)], np.uint8), (8, 4, 1))
    result = adllie.enhance(Photo(pixels, profile=build_profile(WIDE_PRIMARIES[12])), "fast", saturation=-1)
    assert np.ptp(result.pixels, axis=2).max() <= 1
