"""Raw files through the commands and the Python API."""

import json
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import adllie
from adllie.pipeline import measure_input_gain
from adllie_model.image_io.metadata import parse_tags
from adllie_model.image_io.photo import read_photo
from tests.image_io.dng import expose_sensor, write_dng
from tests.photos.conftest import get_error_lines, read_files, run_cli, write_photos

pytest.importorskip("rawpy")


def write_shot(path, exposure=0.05, noise_std=0):
    """Write a ramp with an orange bar, whose brightest value is `exposure` of the sensor's range."""
    scene = np.linspace(0.1, 1, 64)[None, :, None] * np.ones((48, 1, 3))
    scene[16:32] *= (1, 0.4, 0.15)
    values = expose_sensor(scene * exposure) + np.random.default_rng(0).normal(0, noise_std, (48, 64))
    return write_dng(path, values, gps_tags={ExifTags.GPS.GPSLatitudeRef: "N"})


def test_output_names_do_not_collide_or_depend_on_neighbours(tmp_path, triple):
    write_photos(tmp_path / "in", "IMG_1.JPG", "IMG_1.tif")
    for name in ("IMG_1.CR2", "IMG_1.DNG"):
        write_shot(tmp_path / "in" / name)
    run_cli("enhance", tmp_path / "in", "-o", tmp_path / "all", "--weights", triple)
    run_cli("enhance", tmp_path / "in/IMG_1.CR2", "-o", tmp_path / "one", "--weights", triple)
    files = read_files(tmp_path / "all")
    assert files.keys() == {"IMG_1.JPG", "IMG_1.tif", "IMG_1.CR2.tif", "IMG_1.DNG.tif"}
    assert read_files(tmp_path / "one") == {"IMG_1.CR2.tif": files["IMG_1.CR2.tif"]}


def test_input_with_the_output_name_of_a_raw_file_is_refused(tmp_path, capsys):
    write_shot(tmp_path / "in/a.dng")
    write_photos(tmp_path / "in", "a.dng.tif")
    (line,) = get_error_lines(capsys, "enhance", tmp_path / "in", "-o", tmp_path / "out")
    assert "would both be written" in line
    assert not (tmp_path / "out").exists()


def test_command_and_api_agree_and_keep_exif(tmp_path):
    path = write_shot(tmp_path / "a.dng", 0.004, noise_std=2)
    run_cli("enhance", path, "-o", tmp_path / "out")
    result = read_photo(tmp_path / "out/a.dng.tif")
    assert (result.format, result.pixels.dtype) == ("tiff", np.uint16)
    assert parse_tags(result.exif).get_ifd(ExifTags.IFD.GPSInfo)
    np.testing.assert_array_equal(adllie.enhance(path), result)
    np.testing.assert_allclose(adllie.restore(path).render().pixels, result.pixels, atol=30)
    run_cli("enhance", path, "-o", tmp_path / "stripped", "--strip-metadata")
    assert read_photo(tmp_path / "stripped/a.dng.tif").exif is None


def test_very_dark_shot_gives_the_colors_of_a_brighter_one(tmp_path):
    dark, bright = (adllie.enhance(write_shot(tmp_path / "a.dng", exposure)).pixels for exposure in (0.003, 0.03))
    assert dark.mean() == pytest.approx(bright.mean(), rel=0.15)
    assert np.abs(dark * (bright.mean() / dark.mean()) - bright).mean() / 257 < 4


def test_night_sky_is_darkened_more_than_the_subject(tmp_path):
    scene = np.full((96, 128, 3), 0.02)
    scene[:48], scene[-3:] = 0, 0.3  # the sky and a lit strip
    dark_current = 8  # equal in all channels, so the white balance makes it magenta
    photo = read_photo(write_dng(tmp_path / "a.dng", expose_sensor(scene) + dark_current))
    before, after = photo.pixels, adllie.enhance(photo, denoise=0).pixels
    assert after[:40].max() / after[56:88].mean() < 0.5 * before[:40].max() / before[56:88].mean()
    assert after[56:88].mean() > 0.8 * before[56:88].mean()


def test_camera_curve_is_monotonic_and_keeps_black_white_and_grey(tmp_path):
    ramp = np.linspace(0, 65535, 4096).astype(np.uint16)
    photo = adllie.Photo(np.tile(ramp[:, None], (8, 1, 3)), format="raw")
    result = adllie.enhance(photo, denoise=0, shadows=0).pixels[4].astype(int)
    assert (np.diff(result, axis=0) >= 0).all()
    assert (result[0].max(), result[-1].min(), np.ptp(result, axis=1).max()) == (0, 65535, 0)


def test_input_gain_applies_to_very_dark_raw_files_only(tmp_path):
    dark, normal = (read_photo(write_shot(tmp_path / "a.dng", exposure)) for exposure in (0.003, 0.2))
    assert measure_input_gain(dark) > 3
    assert measure_input_gain(normal) == measure_input_gain(dark.replace_fields(format="tiff")) == 1
    black = write_shot(tmp_path / "black.dng", 0)
    assert adllie.enhance(black, denoise=0).pixels.max() == 0


def test_exposure_locked_to_another_format_applies_no_camera_curve(tmp_path):
    path = write_shot(tmp_path / "a.dng", 0.002)
    expected, result = adllie.enhance([read_photo(path).pixels, path], "fast", lock_exposure=True, denoise=0)
    np.testing.assert_array_equal(result, expected)


def test_locked_exposure_keeps_the_brightness_ratio(tmp_path):
    paths = [write_shot(tmp_path / f"in/{index}.dng", exposure) for index, exposure in enumerate((0.004, 0.002))]
    run_cli("enhance", tmp_path / "in", "-o", tmp_path / "out", "--lock-exposure", "--denoise", 0)
    results = [read_photo(tmp_path / "out" / name).pixels for name in ("0.dng.tif", "1.dng.tif")]
    np.testing.assert_array_equal(results[0], adllie.enhance(paths[0], denoise=0))
    assert results[1].mean() < 0.85 * results[0].mean()
    rendered = adllie.restore(paths).render(lock_exposure=True, denoise=0)
    np.testing.assert_array_equal(rendered, results)
    locked = adllie.restore(paths).render(lock_exposure=True)[1]
    assert np.abs(locked.pixels / 257 - results[1] / 257).mean() < 3


@pytest.mark.parametrize(("name", "output_name"), [("a.NEF", "a.NEF.tif"), ("renamed.tif", "renamed.tif")])
def test_strength_0_writes_the_development(tmp_path, triple, name, output_name):
    path = write_shot(tmp_path / name, 0.003)
    run_cli("enhance", path, "-o", tmp_path / "out", "--weights", triple, "--strength", 0)
    result = read_photo(tmp_path / "out" / output_name)
    assert result.format == "tiff"
    np.testing.assert_array_equal(result, read_photo(path))


def test_other_image_with_a_raw_suffix_becomes_a_tiff(tmp_path, triple):
    write_photos(tmp_path, "a.dng")
    run_cli("enhance", tmp_path / "a.dng", "-o", tmp_path / "out", "--weights", triple, "--strength", 0)
    assert Image.open(tmp_path / "out/a.dng.tif").format == "TIFF"


def test_repeated_command_adds_the_comparison_and_then_skips(tmp_path, triple, capsys):
    arguments = "enhance", write_shot(tmp_path / "a.dng"), "-o", tmp_path / "out", "--weights", triple
    for extra_arguments, expected in (((), "a.dng.tif"), (("--compare",), "a.dng.compare.jpg"), (("--compare",), None)):
        run_cli(*arguments, *extra_arguments)
        assert capsys.readouterr().out.split() == ([str(tmp_path / "out" / expected)] if expected else [])
    comparison = np.asarray(Image.open(tmp_path / "out/a.dng.compare.jpg"))
    assert comparison[:, -64:].mean() == pytest.approx(3 * comparison[:, :64].mean(), rel=0.05)
    write_shot(tmp_path / "a.dng", 0.04)
    assert "--overwrite" in get_error_lines(capsys, *arguments)[0]


def test_truncated_file_gives_one_line_and_no_output(tmp_path, triple, capfd):
    path = write_shot(tmp_path / "a.dng")
    path.write_bytes(path.read_bytes()[:3000])
    (line,) = get_error_lines(capfd, "enhance", path, "-o", tmp_path / "out", "--weights", triple)
    assert f"cannot read {path}" in line
    assert read_files(tmp_path / "out") == {}


def test_directory_without_rawpy_still_processes_other_photos(tmp_path, triple, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    write_shot(tmp_path / "in/a.dng")
    arguments = "enhance", tmp_path / "in", "-o", tmp_path / "out", "--weights", triple
    (line,) = get_error_lines(capsys, *arguments)
    assert "pip install rawpy" in line
    write_photos(tmp_path / "in", "a.jpg")
    run_cli(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "a.dng" in line
    assert "pip install rawpy" in line
    assert read_files(tmp_path / "out").keys() == {"a.jpg"}


def test_noise_estimate_grows_with_sensor_noise(tmp_path, capsys):
    for name, noise_std in (("a.dng", 3), ("b.dng", 60)):
        write_shot(tmp_path / name, noise_std=noise_std)
    run_cli("noise", tmp_path, "--json")
    clean, noisy = (0.05 * row["shot"] + row["read"] ** 2 for row in json.loads(capsys.readouterr().out))
    assert noisy > 3 * clean


def test_result_is_enhanced_again_like_its_saved_file(tmp_path):
    result = adllie.enhance(write_shot(tmp_path / "a.dng"), "fast")
    result.save(tmp_path / "a.tif")
    again, expected = (adllie.enhance(source, "fast").pixels for source in (result, tmp_path / "a.tif"))
    np.testing.assert_array_equal(again, expected)
