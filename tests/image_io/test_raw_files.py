"""The metadata of raw files in each container, and files that cannot be read."""

import io
import os
import struct
import sys

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, TiffTags

from adllie_arch.errors import UserError
from adllie_model.image_io.metadata import EXIF_PREFIX, parse_tags, serialize_tags
from adllie_model.image_io.photo import read_photo
from adllie_model.image_io.raw import sensor as sensor_module
from adllie_model.image_io.raw.sensor import read_sensor_image
from adllie_model.image_io.raw.tags import parse_raw_tags, read_raw_tags
from tests.image_io.dng import CAMERA_TO_SRGB, Tag, to_integers, to_rationals, write_dng

rawpy = pytest.importorskip("rawpy")
VALUES = np.random.default_rng(0).integers(512, 2000, (24, 32))
IFD, GPS = ExifTags.IFD, ExifTags.GPS
DATE, LENS = "2024:05:06 07:08:09", "Objektiv für Nacht".encode()
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/" '
    b'xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" xmp:Rating="4" crs:Exposure2012="+2" '
    b'tiff:Orientation="6"/></rdf:RDF></x:xmpmeta>'
)


def write_tagged_dng(path):
    return write_dng(
        path,
        VALUES,
        main_tags={Tag.Orientation: 6, Tag.FNumber: to_rationals(1.8), Tag.XMLPacket: (TiffTags.BYTE, XMP)},
        exif_tags={
            Tag.DateTimeOriginal: DATE,
            Tag.LensModel: (TiffTags.ASCII, LENS),
            Tag.ExposureBiasValue: to_rationals(1, TiffTags.SIGNED_RATIONAL),
            Tag.MakerNote: b"private data",
            Tag.ExifImageWidth: 160,
        },
        gps_tags={GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: to_rationals([48, 8, 15.5])},
    )


def serialize_tiff(entries):
    return serialize_tags(entries).removeprefix(EXIF_PREFIX)


def build_container(name):
    main, shot, gps = {Tag.Model: "M1"}, {Tag.ISOSpeedRatings: 6400}, {GPS.GPSLatitudeRef: "S"}
    tiff = serialize_tiff(main | {IFD.Exif: shot, IFD.GPSInfo: gps})
    jpeg = io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG", exif=EXIF_PREFIX + tiff)
    boxes = zip((b"CMT1", b"CMT2", b"CMT4"), map(serialize_tiff, (main, shot, gps)), strict=True)
    return {
        "nef": tiff,
        "orf": b"IIRO" + tiff[4:],
        "rw2": b"IIU\0" + serialize_tiff({Tag.Make: "Panasonic"})[4:] + jpeg.getvalue(),
        "raf": b"FUJIFILMCCD-RAW ".ljust(148) + jpeg.getvalue(),
        "mrw": b"\0MRM\0\0\0\0\0TTW" + struct.pack(">I", len(tiff)) + tiff,
        "cr3": b"\0\0\0\x0cftypcrx " + b"".join(struct.pack(">I", len(data) + 8) + box + data for box, data in boxes),
    }[name]


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize("name", ["nef", "orf", "rw2", "raf", "mrw", "cr3"])
def test_tags_are_found_in_each_container(name):
    tags = parse_raw_tags(content := build_container(name))
    assert (tags.model, tags.iso, tags.gps) == ("M1", 6400, {GPS.GPSLatitudeRef: "S"})
    assert tags.exposure_time is tags.noise_profile is tags.make is None
    for length in range(0, len(content), 7):
        assert parse_raw_tags(content[:length]).iso in (None, 6400)


def test_sensor_image_has_the_values_and_calibration_of_the_file(tmp_path):
    tags = {Tag.RecommendedExposureIndex: 102400}
    path = write_dng(tmp_path / "a.dng", VALUES, iso=65535, noise_profile=(2e-4, 3e-7), exif_tags=tags)
    sensor = read_sensor_image(path)
    np.testing.assert_array_equal(sensor.values, VALUES)
    assert (sensor.pattern.tolist(), sensor.black_levels.tolist()) == ([[0, 1], [3, 2]], [512] * 4)
    np.testing.assert_allclose(sensor.white_balance, [2, 1, 1.6], rtol=1e-6)
    np.testing.assert_allclose(sensor.camera_to_srgb, CAMERA_TO_SRGB, atol=1e-3)
    assert (sensor.white_level, sensor.tags.iso, sensor.tags.exposure_time) == (16383, 102400, 0.02)
    assert read_raw_tags(path).noise_profile.tolist() == [[2e-4, 3e-7]]


@pytest.mark.parametrize("suffix", [".tif", ".jpg", ".png", ".avif"])
def test_result_has_the_tags_of_the_shot_only(tmp_path, suffix):
    read_photo(write_tagged_dng(tmp_path / "a.dng")).save(path := tmp_path / f"a{suffix}")
    tags = parse_tags((photo := read_photo(path)).exif)
    shot = tags.get_ifd(IFD.Exif)
    assert tags.keys() == {Tag.Make, Tag.Model, IFD.Exif, IFD.GPSInfo}
    numbers = [shot[tag] for tag in (Tag.ExposureTime, Tag.FNumber, Tag.ISOSpeedRatings, Tag.ExposureBiasValue)]
    assert list(map(float, numbers)) == [0.02, 1.8, 800, 1]
    assert (shot[Tag.DateTimeOriginal], shot[Tag.LensModel].encode("latin-1")) == (DATE, LENS)
    assert not shot.keys() & {Tag.MakerNote, Tag.ExifImageWidth}
    assert tags.get_ifd(IFD.GPSInfo) == {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48, 8, 15.5)}
    assert [name in photo.xmp for name in (b"Rating", b"Exposure2012", b"Orientation")] == [True, False, False]
    assert struct.pack("<HH", Tag.ExposureBiasValue, TiffTags.SIGNED_RATIONAL) in path.read_bytes()


def test_tiff_is_one_16_bit_image_with_a_profile(tmp_path):
    (photo := read_photo(write_tagged_dng(tmp_path / "a.dng"))).save(tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        (page,) = tiff.pages
        assert (page.dtype, page.is_dng, page.subifds, page.iccprofile) == (np.uint16, False, None, photo.profile)
        assert page.tags["ExifTag"].value["DateTimeOriginal"] == DATE
        np.testing.assert_array_equal(page.asarray(), photo)


def test_nikon_lens_is_taken_from_the_maker_note(tmp_path):
    lens = to_rationals([24, 70, 2.8, 2.8])[1]
    note = b"Nikon\0\2\x10\0\0" + serialize_tiff({0x84: lens})
    photo = read_photo(write_dng(tmp_path / "a.dng", VALUES, exif_tags={Tag.MakerNote: note}))
    assert parse_tags(photo.exif).get_ifd(IFD.Exif)[Tag.LensSpecification] == lens


def test_raw_file_cannot_be_overwritten_by_save(tmp_path):
    content = (path := write_dng(tmp_path / "a.dng", VALUES)).read_bytes()
    with pytest.raises(UserError, match=r"cannot write an image as '\.dng'"):
        read_photo(path).save(path)
    assert path.read_bytes() == content


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
def test_truncated_file_is_refused_without_other_output(tmp_path, capfd):
    content = write_dng(tmp_path / "a.dng", VALUES).read_bytes()
    for length in (0, 3, 100, 1000, len(content) - 300):
        (tmp_path / "a.dng").write_bytes(content[:length])
        with pytest.raises(UserError, match=r"cannot read .*a\.dng: .*raw file"):
            read_photo(tmp_path / "a.dng")
    assert capfd.readouterr().err == ""


def test_declared_data_past_the_end_of_the_file_is_refused(tmp_path):
    path = write_dng(tmp_path / "a.dng", VALUES, raw_tags={Tag.StripByteCounts: 10**6})
    with pytest.raises(UserError, match="is truncated; copy it again"):
        read_photo(path)


def test_libraw_message_is_filtered_but_other_output_is_kept(tmp_path, capfd, monkeypatch):
    class WritingRawPy(rawpy.RawPy):
        def unpack(self):
            os.write(2, b"progress\n")
            super().unpack()

    monkeypatch.setattr(rawpy, "RawPy", WritingRawPy)
    path = write_dng(tmp_path / "a.dng", VALUES, raw_tags={Tag.ImageLength: 240})
    with pytest.raises(UserError, match="truncated or damaged"):
        read_photo(path)
    os.write(2, b"later\n")
    assert capfd.readouterr().err == "progress\nlater\n"


def test_size_limits_apply_before_decoding(tmp_path, monkeypatch):
    path = write_dng(tmp_path / "a.dng", VALUES, raw_tags={Tag.ImageWidth: 20000, Tag.ImageLength: 20000})
    with pytest.raises(UserError, match=r"20000 x 20000.*250 megapixels"):
        read_photo(path)
    monkeypatch.setattr(sensor_module, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="the limit for a raw file"):
        read_photo(path)


def test_black_level_above_white_level_is_refused(tmp_path):
    with pytest.raises(UserError, match="black level"):
        read_photo(write_dng(tmp_path / "a.dng", VALUES, raw_tags={Tag.WhiteLevel: to_integers(500)}))


def test_missing_rawpy_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    with pytest.raises(UserError, match=r"a\.dng: .*pip install rawpy"):
        read_photo(write_dng(tmp_path / "a.dng", VALUES))


def write_plain_dng(path, values, **options):
    """Write an RGGB mosaic or (H, W, 3) without a WhiteLevel, a color matrix or an EXIF directory."""
    tags = [(Tag.DNGVersion, "B", 4, (1, 4, 0, 0)), (Tag.UniqueCameraModel, "s", 0, "Test")]
    if values.ndim == 2:
        tags += [(Tag.CFARepeatPatternDim, "H", 2, (2, 2)), (0x828E, "B", 4, (0, 1, 1, 2))]
    options |= {"photometric": "cfa"} if values.ndim == 2 else {"photometric": "linear_raw", "planarconfig": "contig"}
    tifffile.imwrite(path, values, extratags=tags, **options)
    return path


@pytest.mark.parametrize("shape", [(32, 48), (32, 48, 3)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"compression": "zlib", "predictor": 34894}])
def test_float_dng_keeps_16_bits_and_negative_noise(tmp_path, shape, dtype, options):
    values = np.random.default_rng(0).uniform(-0.01, 0.1, shape).astype(dtype)
    sensor = read_sensor_image(write_plain_dng(tmp_path / "a.dng", values, **options))
    levels = (sensor.values - sensor.black_levels[0]) / (sensor.white_level - sensor.black_levels[0])
    np.testing.assert_allclose(levels, values, atol=1e-5)
    gray_path = write_plain_dng(tmp_path / "b.dng", np.full(shape, 0.05, dtype), **options)
    np.testing.assert_allclose(read_photo(gray_path).pixels / 65535, 0.348, atol=0.002)  # sRGB of 0.05 at +1 EV


def test_integer_deflate_is_not_reported_as_damage(tmp_path):
    with pytest.raises(UserError, match="Deflate only with floating-point"):
        read_photo(write_plain_dng(tmp_path / "a.dng", VALUES.astype(np.uint16), compression="zlib"))
