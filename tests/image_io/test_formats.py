"""AVIF, files with several images, raw files, size limits and .npy ranges."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from adllie.cli import main
from adllie_arch.errors import UserError
from adllie_model.data.storage import open_store
from adllie_model.image_io.images import decode_image, read_size
from adllie_model.image_io.photo import Photo, read_photo
from tests.data.helpers import make_scene_image

pillow_heif.register_heif_opener()
PIXELS = make_scene_image(0)
UNIT_ARRAY = np.random.default_rng(0).random((32, 48, 3), np.float32)


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize(("mode", "orientation"), [("L", 1), ("RGBA", 1), ("RGB", 5), ("RGB", 6)])
def test_avif_round_trip(tmp_path, mode, orientation):
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).convert(mode).save(
        tmp_path / "a.avif", exif=make_exif(orientation)
    )
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.avif")))
    np.testing.assert_array_equal(photo := read_photo(tmp_path / "a.avif"), expected)
    photo.save(tmp_path / "b.avif")
    result = Image.open(tmp_path / "b.avif")
    assert (result.format, result.mode) == ("AVIF", mode)
    np.testing.assert_allclose(ImageOps.exif_transpose(result), expected, atol=8)


@pytest.mark.parametrize("bits", [10, 12])
def test_avif_is_read_at_full_depth_and_keeps_color_codes(tmp_path, bits):
    levels = PIXELS.astype(np.uint16) // 8
    content = imagecodecs.avif_encode(levels, 100, bitspersample=bits, primaries=12, transfer=13, speed=10)
    (tmp_path / "a.avif").write_bytes(content.replace(b"ftypavif", b"ftypmif1"))
    photo = read_photo(tmp_path / "a.avif")
    np.testing.assert_allclose(photo.pixels / 65535 * (2**bits - 1), levels, atol=0.1)
    photo.save(tmp_path / "b.avif")
    assert b"nclx" + struct.pack(">HH", 12, 13) in (tmp_path / "b.avif").read_bytes()


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize(("channel_count", "is_opaque"), [(1, False), (2, False), (3, False), (4, False), (4, True)])
def test_deep_avif_keeps_depth_alpha_and_metadata(tmp_path, bits, channel_count, is_opaque):
    levels = np.dstack([PIXELS, PIXELS[..., 1]]).astype(np.uint16) // 4 + 3
    levels[..., 3] |= (2**bits - 1) * is_opaque
    content = imagecodecs.avif_encode(levels[..., :channel_count].copy(), 100, bitspersample=bits, speed=10)
    (tmp_path / "a.avif").write_bytes(content)
    metadata = {"profile": imagecodecs.cms_profile("adobergb"), "xmp": b"<x>label</x>"}
    photo = read_photo(tmp_path / "a.avif").replace_fields(exif=make_exif(6), **metadata)
    photo.save(tmp_path / "b.avif")
    result = read_photo(tmp_path / "b.avif")
    assert (result.stored_max_value, result.profile, result.xmp) == (2**bits - 1, *metadata.values())
    assert Image.open(tmp_path / "b.avif").getexif()[ExifTags.Base.Orientation] == 6
    assert np.abs(result.color.astype(int) - photo.color).mean() < 200
    assert len(np.unique(result.color)) > len(np.unique(photo.color >> 8))
    np.testing.assert_allclose(result.alpha, photo.alpha, atol=600)


def write_color_codes(path, transfer):
    if path.suffix == ".avif":
        path.write_bytes(imagecodecs.avif_encode(PIXELS, 90, primaries=9, transfer=transfer, speed=10))
    elif path.suffix == ".heic":
        Image.fromarray(PIXELS).save(path, save_nclx_profile=True, transfer_characteristics=transfer)
    else:
        (info := PngImagePlugin.PngInfo()).add(b"cICP", codes := bytes([9, transfer, 0, 1]))
        profile = imagecodecs.cms_profile("srgb") + b"cicp\0\0\0\0" + codes if path.suffix != ".png" else None
        Image.fromarray(PIXELS).save(path, pnginfo=info, icc_profile=profile)


@pytest.mark.parametrize("suffix", [".avif", ".heic", ".png", ".jpg", ".tif"])
@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_photo_is_refused(tmp_path, suffix, transfer, name):
    write_color_codes(path := tmp_path / f"a{suffix}", transfer)
    for read in (read_photo, lambda path: decode_image(path.read_bytes(), path)):
        with pytest.raises(UserError, match=name):
            read(path)
    write_color_codes(path, 13)
    np.testing.assert_allclose(read_photo(path), PIXELS, atol=10)


def test_linear_transfer_is_refused_and_linear_gamma_is_named(tmp_path):
    write_color_codes(tmp_path / "a.avif", 8)
    with pytest.raises(UserError, match="linear"):
        read_photo(tmp_path / "a.avif")
    (info := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(PIXELS).save(tmp_path / "a.png", pnginfo=info)
    with pytest.warns(UserWarning, match="gamma of 1"):
        read_photo(tmp_path / "a.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".heic", ".avif"])
def test_dropped_gain_map_and_motion_video_are_named(tmp_path, suffix):
    xmp = b'<x xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"/>'
    Image.fromarray(PIXELS).save(path := tmp_path / f"a{suffix}", xmp=xmp)
    path.write_bytes(path.read_bytes() + b"\0\0\0\x18mpvd\0\0\0\x10ftypmp42\0\0\0\0")
    with pytest.warns(UserWarning, match="ignored its HDR gain map, motion video"):
        read_photo(path).save(tmp_path / f"b{suffix}")
    assert read_photo(tmp_path / f"b{suffix}").ignored == ()


def test_primary_heic_image_is_read(tmp_path):
    images = pillow_heif.from_pillow(Image.new("RGB", (16, 16)))
    images.add_from_pillow(Image.fromarray(PIXELS))
    images.save(tmp_path / "a.heic", primary_index=1, quality=95)
    with pytest.warns(UserWarning, match=r"a\.heic: ignored its secondary images"):
        np.testing.assert_allclose(read_photo(tmp_path / "a.heic"), PIXELS, atol=8)


def test_first_view_of_stereo_mpo_is_read(tmp_path):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "MPO", save_all=True, append_images=[Image.new("RGB", (48, 32))])
    content = bytearray(file.getvalue())
    struct.pack_into(
        "<I", content, content.index(struct.pack("<I", 0x030000), content.index(b"MPF") + 50) + 16, 0x020002
    )
    (tmp_path / "a.MPO").write_bytes(content)
    assert open_store(tmp_path).list_entries() == [("a", "a.MPO")]
    with pytest.warns(UserWarning, match="secondary images"):
        np.testing.assert_array_equal(read_photo(tmp_path / "a.MPO"), Image.open(file))


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_tiff_palette_scale_is_detected(tmp_path, scale):
    colormap, indices = np.random.default_rng(0).integers(256, size=(3, 256), dtype=np.uint16), PIXELS[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", indices, photometric="palette", colormap=colormap * scale)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif"), colormap.T[indices])


def test_tiff_thumbnail_page_is_skipped(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[::4, ::4], subfiletype=1)
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, append=True)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif"), PIXELS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cr2.tif", b"II*\0\x10\0\0\0CR\x02\0"),
        ("cr3", b"\0\0\0\x18ftypcrx "),
        ("raf.jpg", b"FUJIFILMCCD-RAW 0201"),
        ("orf", b"IIRO\x08\0\0\0"),
        ("rw2", b"IIU\0\x18\0\0\0"),
        ("a.NEF", {}),
        ("dng.tif", {"extratags": [(50706, "B", 4, b"\1\4\0\0")]}),
        ("preview.tif", {"subfiletype": 1}),
    ],
)
def test_raw_file_is_named_as_raw(tmp_path, name, content):
    if isinstance(content, dict):
        tifffile.imwrite(tmp_path / name, PIXELS, **content)
    else:
        (tmp_path / name).write_bytes(content + bytes(64))
    for read in (read_photo, lambda path: decode_image(path.read_bytes(), path)):
        with pytest.raises(UserError, match="camera's raw file"):
            read(tmp_path / name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".tif"])
def test_pillow_pixel_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, suffix):
    Image.fromarray(PIXELS).save(path := tmp_path / f"a{suffix}", exif=make_exif(6))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    (photo := read_photo(path)).save(path)
    assert photo.pixels.shape == decode_image(path.read_bytes(), path).shape == (48, 32, 3)
    assert read_size(path) in (None, (48, 32))
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_round_trip(tmp_path):
    Photo(np.full((12240, 16320, 1), 20, np.uint8), "L").save(tmp_path / "a.jpg")
    assert read_photo(tmp_path / "a.jpg").pixels.shape == (12240, 16320, 1)


def test_oversized_jpeg_is_rejected_from_header(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes().replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, 60000, 60000)))
    with pytest.raises(UserError, match="60000 x 60000"):
        read_photo(path)


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_rejected(progressive):
    file = io.BytesIO()
    Image.fromarray((UNIT_ARRAY * 255).astype(np.uint8)).save(file, "JPEG", progressive=progressive)
    with pytest.raises(UserError, match="damaged"):
        decode_image(file.getvalue()[:-200], "a.jpg")


@pytest.mark.parametrize(
    "array",
    [UNIT_ARRAY, UNIT_ARRAY.astype(np.float16) / 50, 2 * UNIT_ARRAY - 1, np.where(UNIT_ARRAY > 0.998, 2.5, UNIT_ARRAY)],
    ids=["unit", "dark", "signed", "unclamped"],
)
def test_evaluate_rejects_array_of_ambiguous_range(tmp_path, array):
    for name, values in (("results", array), ("references", PIXELS)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", values)
        np.save(tmp_path / f"{name}.npy", values)
    for suffix in ("", ".npy"):
        with pytest.raises(SystemExit, match=r"\.npy has float values .* may be \[0, 1\] or \[0, 255\]"):
            main(["evaluate", f"{tmp_path}/results{suffix}", f"{tmp_path}/references{suffix}"])


@pytest.mark.parametrize(
    ("directory", "arrays"),
    [
        ("low", [UNIT_ARRAY.round()]),
        ("low", [UNIT_ARRAY.round().astype(np.uint8)]),
        ("low", [2 * UNIT_ARRAY]),
        ("low", [UNIT_ARRAY, 40 * UNIT_ARRAY]),
        ("short_sid2/00001", [UNIT_ARRAY]),
    ],
    ids=["whole numbers", "uint8", "above 1", "brighter sibling", "SID"],
)
def test_very_dark_array_is_read_in_8_bit_range(tmp_path, directory, arrays):
    (tmp_path / directory).mkdir(parents=True)
    for index, array in enumerate(arrays):
        np.save(tmp_path / directory / f"{index}.npy", array)
    image = open_store(tmp_path).read_image(f"{directory}/0.npy")
    np.testing.assert_allclose(image / np.iinfo(image.dtype).max * 255, arrays[0][..., ::-1], atol=0.002)
