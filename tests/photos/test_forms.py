"""Each file variant is processed by the command and read back with a third-party library."""

import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from adllie import enhance
from adllie_model.image_io.photo import Photo, read_photo
from tests.photos.conftest import build_gain_network, get_error_lines, make_dark_image, run_cli

pillow_heif.register_heif_opener()
P3_CHROMATICITIES = {"whitepoint": (0.3127, 0.329, 1), "primaries": (0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1)}
P3 = imagecodecs.cms_profile("rgb", **P3_CHROMATICITIES, gamma=2.2)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">five stars</x:xmpmeta>'
METADATA_SUFFIXES = [".jpg", ".png", ".tif", ".webp", ".heic"]


def make_camera_exif(orientation=1):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: "Maker", ExifTags.Base.Orientation: orientation})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 6400, ExifTags.Base.MakerNote: b"private"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    return exif.tobytes()


def assert_metadata(path):
    with Image.open(path) as image:
        exif = image.getexif()
        assert (exif[ExifTags.Base.Make], image.info["icc_profile"], image.info["xmp"]) == ("Maker", P3, XMP)
        assert exif.get_ifd(ExifTags.IFD.Exif) == {ExifTags.Base.ISOSpeedRatings: 6400, 0x927C: b"private"}
        assert exif.get_ifd(ExifTags.IFD.GPSInfo) == {ExifTags.GPS.GPSLatitudeRef: "N"}


def save_with_metadata(path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    exif = Image.Exif()
    exif.load(make_camera_exif())
    if path.suffix == ".tif":
        exif[ExifTags.Base.XMLPacket] = XMP
    Image.fromarray(make_dark_image()).save(
        path, exif=exif.tobytes(), icc_profile=P3, xmp=XMP, pnginfo=text, dpi=(300, 300)
    )


def read_upright(path, mode=None):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert(mode or image.mode)).astype(int)


@pytest.mark.parametrize("size", [(1, 1), (17, 29)])
@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        (suffix, mode)
        for suffix, modes in {
            ".jpg": "L RGB CMYK",
            ".png": "L LA RGB RGBA",
            ".tif": "L LA RGB RGBA CMYK",
            ".webp": "RGB RGBA",
            ".bmp": "L RGB",
            ".ppm": "L RGB",
            ".heic": "L RGB RGBA",
        }.items()
        for mode in modes.split()
    ],
)
def test_8_bit_file_keeps_format_mode_and_alpha(tmp_path, enhanced, suffix, mode, size):
    image = Image.fromarray(make_dark_image(*size)).convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(4 * make_dark_image(*size, 1)))
    image.save(source := tmp_path / f"a{suffix}", lossless=True)
    output = enhanced(source)
    with Image.open(source) as before, Image.open(output) as after:
        assert (after.format, after.mode, after.size) == (before.format, before.mode, before.size)
    tolerance = {".jpg": 5, ".heic": 8}.get(suffix, mode == "CMYK")
    np.testing.assert_allclose(read_upright(output, "RGB"), 3 * read_upright(source, "RGB"), atol=tolerance)
    np.testing.assert_allclose(
        read_upright(output, "RGBA")[..., 3], read_upright(source, "RGBA")[..., 3], atol=2 * bool(tolerance)
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_dark_16_bit_file_keeps_bit_depth(tmp_path, enhanced, suffix, channels):
    pixels, source = np.atleast_3d(make_dark_image(channels=channels).astype(np.uint16)), tmp_path / f"a{suffix}"
    if suffix == ".png":
        source.write_bytes(imagecodecs.png_encode(pixels.squeeze()))
    else:
        alpha = {"extrasamples": ["unassalpha"], "planarconfig": "contig"} if channels % 2 == 0 else {}
        tifffile.imwrite(source, pixels.squeeze(), photometric="rgb" if channels > 2 else "minisblack", **alpha)
    pixels[..., : 3 if channels > 2 else 1] *= 3
    np.testing.assert_array_equal(imagecodecs.imread(enhanced(source)), pixels.squeeze(), strict=True)


@pytest.mark.parametrize("bits", [10, 12])
def test_high_depth_heic_keeps_bit_depth(tmp_path, enhanced, bits):
    pixels = make_dark_image(dtype=np.uint16)
    pillow_heif.encode("RGB;16", (26, 18), pixels.tobytes(), tmp_path / "a.heic", bit_depth=bits, quality=-1)
    result = pillow_heif.open_heif(enhanced(tmp_path / "a.heic"), convert_hdr_to_8bit=False)
    assert result.info["bit_depth"] == bits
    np.testing.assert_allclose(np.asarray(result), 3 * pixels, atol=2000)


@pytest.mark.parametrize(
    "layout",
    [
        {"compression": "lzw", "predictor": True, "rowsperstrip": 4},
        {"compression": "zlib", "tile": (16, 16)},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"planarconfig": "separate"},
    ],
    ids=str,
)
def test_tiff_layout_does_not_affect_result(tmp_path, enhanced, layout):
    pixels = make_dark_image(dtype=np.uint16)
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in layout else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **layout)
    np.testing.assert_array_equal(tifffile.imread(enhanced(tmp_path / "a.tif")), 3 * pixels, strict=True)


def test_float_inverted_jpeg_and_premultiplied_tiffs(tmp_path, enhanced):
    def enhance_tiff(pixels, **options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        return tifffile.imread(enhanced(tmp_path / "a.tif", "--overwrite"))

    floats, gray = make_dark_image(dtype=np.float32), make_dark_image(channels=1)
    np.testing.assert_allclose(enhance_tiff(floats, photometric="rgb"), 3 * floats, atol=1e-6, strict=True)
    np.testing.assert_array_equal(enhance_tiff(255 - gray, photometric="miniswhite"), 3 * gray)
    np.testing.assert_allclose(enhance_tiff(make_dark_image(), compression="jpeg"), 3 * make_dark_image(), atol=12)
    half_transparent = np.full((4, 4, 4), (20, 40, 60, 128), np.uint8)  # 3 * 60 saturates at alpha, 128
    assert enhance_tiff(half_transparent, extrasamples=["assocalpha"])[0, 0].tolist() == [60, 120, 128, 128]


def test_bmp_with_alpha_and_16_bit_ppm(tmp_path, enhanced):
    cv2.imwrite(tmp_path / "a.bmp", make_dark_image(channels=4)[..., [2, 1, 0, 3]])
    np.testing.assert_array_equal(
        read_upright(enhanced(tmp_path / "a.bmp")), make_dark_image(channels=4) * [3, 3, 3, 1]
    )
    cv2.imwrite(tmp_path / "a.ppm", make_dark_image(dtype=np.uint16))
    result = cv2.imread(enhanced(tmp_path / "a.ppm"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(result, 3 * make_dark_image(dtype=np.uint16), strict=True)


@pytest.mark.parametrize(
    ("suffix", "options"), [(".png", {}), (".png", {"transparency": 0}), (".tif", {}), (".bmp", {})]
)
def test_palette_is_converted_to_rgb(tmp_path, enhanced, suffix, options):
    Image.fromarray(make_dark_image()).quantize(16).save(source := tmp_path / f"a{suffix}", **options)
    pixels = read_upright(source, "RGBA")
    expected = np.where(pixels[..., 3:], pixels * [3, 3, 3, 1], pixels)  # hidden pixels are unchanged
    np.testing.assert_array_equal(read_upright(enhanced(source), "RGBA"), expected)


@pytest.mark.parametrize("suffix", METADATA_SUFFIXES)
def test_metadata_is_preserved(tmp_path, enhanced, suffix):
    save_with_metadata(source := tmp_path / f"a{suffix}")
    assert_metadata(output := enhanced(source))
    assert Image.open(output).info.get("dpi") == Image.open(source).info.get("dpi")


@pytest.mark.parametrize("suffix", METADATA_SUFFIXES)
def test_16_bit_image_keeps_metadata_in_every_format(tmp_path, enhanced, suffix):
    save_with_metadata(tmp_path / "a.jpg")
    read_photo(tmp_path / "a.jpg").replace_fields(pixels=make_dark_image(dtype=np.uint16)).save(
        tmp_path / f"deep{suffix}"
    )
    assert_metadata(enhanced(tmp_path / f"deep{suffix}"))


def test_jpeg_keeps_iptc_and_comment_but_not_thumbnail(tmp_path, enhanced):
    directory = struct.pack("<HHHII", 1, ExifTags.Base.Orientation, 3, 1, 1)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + directory + struct.pack("<I", 26) + directory + bytes(4)
    caption = b"\xff\xed\x00\x10Photoshop 3.0\0"
    Image.fromarray(make_dark_image()).save(tmp_path / "a.jpg", exif=exif, comment="dusk", extra=caption)
    assert Image.open(tmp_path / "a.jpg").getexif().get_ifd(ExifTags.IFD.IFD1)
    result = Image.open(output := enhanced(tmp_path / "a.jpg"))
    assert not result.getexif().get_ifd(ExifTags.IFD.IFD1)
    assert result.info["comment"] == b"dusk"
    assert caption in output.read_bytes()


@pytest.mark.parametrize(
    ("suffix", "orientation"),
    [*((".jpg", value) for value in range(1, 9)), *((suffix, 6) for suffix in METADATA_SUFFIXES[1:])],
)
def test_orientation_is_applied_and_restored(tmp_path, suffix, orientation):
    Image.fromarray(make_dark_image()).save(source := tmp_path / f"a{suffix}", exif=make_camera_exif(orientation))
    photo = enhance(source, build_gain_network(3))
    np.testing.assert_allclose(np.asarray(photo), 3 * read_upright(source), atol=3 * (suffix == ".heic"))
    for name in (f"b{suffix}", "b.bmp"):
        photo.save(tmp_path / name)
        np.testing.assert_allclose(read_upright(tmp_path / name), np.asarray(photo), atol=10)


def test_network_input_is_independent_of_profile(tmp_path, enhanced):
    linear = imagecodecs.cms_profile("rgb", **P3_CHROMATICITIES, gamma=1.0)
    srgb, options = imagecodecs.cms_profile("srgb"), {"colorspace": "rgb", "outdtype": np.float32}
    pixels = make_dark_image(dtype=np.float32)
    for profile in (P3, linear):
        stored = (imagecodecs.cms_transform(pixels, srgb, profile, **options) * 65535).round().astype(np.uint16)
        tifffile.imwrite(tmp_path / "a.tif", stored, iccprofile=profile)
        result = tifffile.imread(enhanced(tmp_path / "a.tif", "--overwrite"))
        np.testing.assert_allclose(imagecodecs.cms_transform(result, profile, srgb, **options), 3 * pixels, atol=2e-3)


def test_cmyk_profile_is_applied(tmp_path, enhanced):
    """In this profile K maps linearly to L* from 100 to 0, and C, M and Y have no effect."""

    def make_lut_tag(inputs, outputs, corners):
        head = b"mft1" + struct.pack(">4x3Bx9i", inputs, outputs, 2, *np.eye(3, dtype=int).ravel() << 16)
        return head + bytes(range(256)) * inputs + bytes(corners) + bytes(range(256)) * outputs

    to_lab, to_cmyk = (
        make_lut_tag(4, 3, [255, 128, 128, 0, 128, 128] * 8),
        make_lut_tag(3, 4, [0, 0, 0, 255] * 4 + [0] * 16),
    )
    tags = struct.pack(">I4s2I4s2I", 2, b"A2B0", 156, len(to_lab), b"B2A0", 156 + len(to_lab), len(to_cmyk))
    header = struct.pack(">I4xB3x12s12x4s88x", 156 + len(to_lab + to_cmyk), 2, b"prtrCMYKLab ", b"acsp")
    Image.new("CMYK", (4, 4), (0, 0, 0, 230)).save(tmp_path / "a.tif", icc_profile=header + tags + to_lab + to_cmyk)
    # L* 9.8 is 27 in sRGB, and 81 is L* 34.4.
    assert Image.open(enhanced(tmp_path / "a.tif")).getpixel((0, 0)) == pytest.approx((0, 0, 0, 167), abs=1)


@pytest.mark.filterwarnings("ignore:Metadata Warning")
def test_invalid_exif_tag_does_not_affect_other_tags(tmp_path, enhanced):
    credit = "© Zoë".encode()
    tags = [(ExifTags.Base.Copyright, "s", 0, credit), (ExifTags.Base.Orientation, "s", 0, "up")]
    caption = b"\x1c\x02\x78\x00\x07at dusk"
    tifffile.imwrite(tmp_path / "a.tif", make_dark_image(), extratags=[*tags, (ExifTags.Base.IPTCNAA, "I", 3, caption)])
    content = enhanced(tmp_path / "a.tif").read_bytes()
    assert credit in content
    assert Image.open(tmp_path / "out/a.tif").tag_v2[ExifTags.Base.IPTCNAA] == caption
    long_exif = make_camera_exif() + bytes(range(256)) * 300
    read_photo(tmp_path / "a.tif").replace_fields(exif=long_exif).save(tmp_path / "a.jpg")
    assert Image.open(enhanced(tmp_path / "a.jpg")).info["exif"] == long_exif


def test_out_of_gamut_colors_are_preserved(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=P3)
    np.testing.assert_array_equal(enhance(tmp_path / "a.png", build_gain_network(1)), pixels)


@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        {"icc_profile": imagecodecs.cms_profile("gray", gamma=1.0)},
        {"icc_profile": b"damaged"},
        {"exif": b"Exif\0\0damaged"},
    ],
    ids=["sRGB", "profile of another space", "damaged profile", "damaged EXIF"],
)
def test_ineffective_metadata_is_ignored_and_preserved(tmp_path, enhanced, options):
    Image.fromarray(make_dark_image()).save(tmp_path / "a.png", **options)
    result = Image.open(enhanced(tmp_path / "a.png"))
    np.testing.assert_array_equal(result, 3 * make_dark_image())
    assert result.info.items() >= options.items()


def test_format_is_detected_from_content(tmp_path, enhanced):
    Image.fromarray(make_dark_image()).save(tmp_path / "a.jpg", "PNG")
    Image.fromarray(make_dark_image()).save(
        tmp_path / "IMG", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))]
    )
    assert [Image.open(enhanced(tmp_path / name)).format for name in ("a.jpg", "IMG")] == ["PNG", "JPEG"]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".avif"])
def test_multi_frame_file_is_rejected(tmp_path, capsys, triple, suffix):
    frames = [Image.fromarray(make_dark_image() * gain) for gain in (1, 2)]
    frames[0].save(source := tmp_path / f"a{suffix}", save_all=True, append_images=frames[1:])
    (line,) = get_error_lines(capsys, "enhance", source, "-o", tmp_path / "out", "--weights", triple)
    assert "2 pages or frames" in line


def test_oversized_image_is_rejected_from_header(tmp_path, capsys, triple):
    Image.new("L", (1, 1)).save(source := tmp_path / "a.png")
    content = bytearray(source.read_bytes())
    content[16:24] = struct.pack(">II", 20000, 15000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    source.write_bytes(content)
    (line,) = get_error_lines(capsys, "enhance", source, "-o", tmp_path / "out", "--weights", triple)
    assert "20000 x 15000" in line


@pytest.mark.parametrize("suffix", METADATA_SUFFIXES)
def test_attack_preserves_metadata(tmp_path, suffix):
    save_with_metadata(tmp_path / "a.jpg")
    run_cli("attack", tmp_path / "a.jpg", "-o", tmp_path / f"b{suffix}", "--shot", 1e-4, "--read", 0)
    assert_metadata(tmp_path / f"b{suffix}")


@pytest.mark.parametrize("xmp", [b'<x tiff:Orientation="6"/>', b"<tiff:Orientation>6</tiff:Orientation>"])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_attack_resets_xmp_orientation(tmp_path, suffix, xmp):
    source, output = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    Photo(make_dark_image(), exif=make_camera_exif(6), xmp=xmp).save(source)
    run_cli("attack", source, "-o", output, "--shot", 0, "--read", 0)
    assert read_upright(output).shape == read_upright(source).shape
    assert Image.open(output).info["xmp"] == xmp.replace(b"6", b"1")


@pytest.mark.parametrize("suffix", [".bmp", ".ppm"])
@pytest.mark.parametrize(("color_mode", "space"), [("RGB", "rgb"), ("L", "gray")])
def test_format_without_profiles_is_written_as_srgb(tmp_path, suffix, color_mode, space):
    linear = imagecodecs.cms_profile(space, **P3_CHROMATICITIES if space == "rgb" else {}, gamma=1.0)
    Photo(np.full((4, 4, len(color_mode)), 55, np.uint8), color_mode, profile=linear).save(tmp_path / f"a{suffix}")
    assert Image.open(tmp_path / f"a{suffix}").mode == color_mode
    np.testing.assert_allclose(read_upright(tmp_path / f"a{suffix}"), 128, atol=1)


def test_palette_tiff_keeps_alpha(tmp_path, enhanced):
    image = Image.fromarray(make_dark_image()).quantize(16).convert("PA")
    image.putalpha(Image.fromarray(make_dark_image(channels=1)))
    image.save(source := tmp_path / "a.tif")
    np.testing.assert_array_equal(read_upright(enhanced(source)), np.asarray(image.convert("RGBA")) * [3, 3, 3, 1])


def test_extended_xmp_follows_main_packet(tmp_path, enhanced):
    extended_xmp = b"http://ns.adobe.com/xmp/extension/\0" + 32 * b"A" + struct.pack(">II", 4, 0) + b"more"
    segment = b"\xff\xe1" + struct.pack(">H", len(extended_xmp) + 2) + extended_xmp
    Image.fromarray(make_dark_image()).save(tmp_path / "a.jpg", xmp=XMP, extra=segment)
    output = enhanced(tmp_path / "a.jpg")
    assert XMP + segment in output.read_bytes()
    assert Image.open(output).info["xmp"] == XMP
