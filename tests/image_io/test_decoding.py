import io

import cv2
import imagecodecs
import lmdb
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from adllie_arch.errors import UserError
from adllie_model.data.pairing import find_pairs
from adllie_model.image_io import images
from adllie_model.image_io.color import to_srgb
from adllie_model.image_io.images import decode_image, read_size
from adllie_model.image_io.photo import read_photo
from tests.data.helpers import run_lmdb_command

RGB = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
RGB_16BIT, HALF_ALPHA = RGB * np.uint16(257), np.full((5, 7), 128, np.uint8)


LINEAR_PROFILE = imagecodecs.cms_profile(
    "rgb", whitepoint=(0.3127, 0.329, 1), primaries=(0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1), gamma=1.0
)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
pillow_heif.register_heif_opener()


def encode_image(format_name, pixels=RGB, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format_name, **options)
    return file.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def encode_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **{"photometric": "rgb"} | options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.dstack([RGB, HALF_ALPHA]), {"extrasamples": ["unassalpha"]}, RGB),
        (np.dstack([RGB // 3, 0 * HALF_ALPHA + 85]), {"extrasamples": ["assocalpha"]}, RGB_16BIT // 771 * 771),
        (RGB_16BIT.transpose(2, 0, 1), {"planarconfig": "separate", "byteorder": ">"}, RGB_16BIT),
        (RGB / np.float32(255), {}, RGB_16BIT),
        (RGB[..., 0], {"photometric": "minisblack"}, RGB[..., [0, 0, 0]]),
        (np.dstack([255 - RGB, 0 * HALF_ALPHA]), {"photometric": "separated"}, RGB_16BIT),
    ],
    ids=["alpha", "premultiplied", "planes", "float", "gray", "CMYK"],
)
def test_tiff_variants_decode_to_rgb(stored, options, expected):
    image = decode_image(encode_tiff(stored, **options), "a.tif")
    np.testing.assert_array_equal(image, expected, strict=True)
    assert image.flags.c_contiguous and image.flags.writeable


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP", "TIFF", "HEIF"])
def test_every_orientation_is_applied(format_name):
    for orientation in range(1, 9):
        content = encode_image(format_name, exif=make_exif(orientation))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert expected.size == ((5, 7) if orientation > 4 else (7, 5))
        np.testing.assert_array_equal(decode_image(content, "a"), expected)


def test_png_orientation_is_found_in_every_location(tmp_path):
    expected, exif = np.rot90(RGB, -1), make_exif(6)
    content = encode_image("PNG", exif=exif)
    (tmp_path / "a.png").write_bytes(content)
    assert read_size(tmp_path / "a.png") == (7, 5)
    start, end = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    after_pixels = content[:start] + content[end:-12] + content[start:end] + content[-12:]
    np.testing.assert_array_equal(decode_image(after_pixels, "a"), expected)
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}", zip=True)
    np.testing.assert_array_equal(decode_image(encode_image("PNG", pnginfo=text), "a"), expected)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "TIFF", "HEIF"])
def test_profile_is_applied_as_in_enhance(tmp_path, format_name, mode):
    profile = LINEAR_PROFILE if mode == "RGB" else imagecodecs.cms_profile("gray", gamma=1.0)
    content = encode_image(format_name, np.full_like(RGB, 55), mode, icc_profile=profile)
    image = decode_image(content, "a")
    np.testing.assert_allclose(image / 257, 128, atol=1.5)  # linear 55 is 128 in sRGB
    (tmp_path / "a").write_bytes(content)
    np.testing.assert_array_equal(image, to_srgb(read_photo(tmp_path / "a")), strict=True)


@pytest.mark.parametrize(
    ("format_name", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((name, "RGB", {"icc_profile": SRGB_PROFILE, "exif": make_exif(1)}) for name in ("PNG", "JPEG")),
        *((name, mode, {}) for name in ("JPEG", "BMP", "WEBP") for mode in ("L", "RGB")),
    ],
)
def test_srgb_file_uses_opencv_and_matches_enhance(tmp_path, monkeypatch, format_name, mode, options):
    (tmp_path / "a").write_bytes(content := encode_image(format_name, mode=mode, **options))
    monkeypatch.setattr(images, "decode_file", lambda _: pytest.fail("the slower decoder was used"))
    image = decode_image(content, "a")
    np.testing.assert_array_equal(image, cv2.imread(tmp_path / "a")[..., ::-1], strict=True)
    np.testing.assert_array_equal(image, to_srgb(read_photo(tmp_path / "a")), strict=True)


@pytest.mark.parametrize("flags", [[], ["--tiled"]])
def test_database_matches_profiled_rotated_and_heic_sources(tmp_path, flags):
    contents = {
        "plain.png": encode_image("PNG"),
        "rotated.png": encode_image("PNG", exif=make_exif(6)),
        "profiled.png": encode_image("PNG", icc_profile=LINEAR_PROFILE),
        "profiled_webp.webp": encode_image("WEBP", icc_profile=LINEAR_PROFILE),
        "phone.heic": encode_image("HEIF"),
    }
    (source := tmp_path / "source").mkdir()
    for name, content in contents.items():
        (source / name).write_bytes(content)
    run_lmdb_command(source, source, "-o", tmp_path / "out", *flags)
    paired = find_pairs(tmp_path / "out/lq.lmdb", source)
    expected = {pair.name: paired.load(pair) for pair in paired.pairs}
    assert [name for name, (image, _) in expected.items() if image.dtype == np.uint16] == ["profiled", "profiled_webp"]
    for stored_image, source_image in expected.values():
        np.testing.assert_array_equal(stored_image, source_image, strict=True)
    if not flags:  # a reader that ignores metadata gets the same pixels
        with lmdb.open(str(tmp_path / "out/lq.lmdb"), readonly=True) as environment, environment.begin() as transaction:
            assert transaction.get(b"plain") == contents["plain.png"]
            for name, (_, image) in expected.items():
                np.testing.assert_array_equal(imagecodecs.png_decode(transaction.get(name.encode())), image)


@pytest.mark.parametrize("max_value", [100, 255, 4095, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_netpbm_is_scaled_by_maxval(kind, max_value):
    pixels = RGB if kind % 3 == 0 else RGB[..., :1]
    levels = np.rint(pixels / 255 * max_value).astype(">u2" if max_value > 255 else "u1")
    body = levels.tobytes() if kind > 3 else " ".join(map(str, levels.flat)).encode() + b"\n"
    image = decode_image(b"P%d\n# 1 2 3\n7 5\n%d\n" % (kind, max_value) + body, "a.ppm")
    assert np.abs(image / np.iinfo(image.dtype).max - levels / max_value).max() < 1 / 255


def test_invalid_tiff_is_reported():
    with pytest.raises(UserError, match=r"a\.tif: its float values range from"):
        decode_image(encode_tiff(RGB.astype(np.float32)), "a.tif")
    with pytest.raises(UserError, match=r"a\.tif is damaged"):
        decode_image(encode_tiff(RGB)[:-20], "a.tif")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_orientation_tag_is_ignored(tmp_path):
    exif = bytearray(make_exif(6))
    exif[23] = 3  # the value count: three values do not fit in the entry, so its value is read as an offset
    (tmp_path / "a.png").write_bytes(content := encode_image("PNG", exif=bytes(exif)))
    np.testing.assert_array_equal(decode_image(content, "a"), RGB)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png"), RGB)
