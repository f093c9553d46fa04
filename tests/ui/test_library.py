"""The library and the renderer, without Gradio."""

import io
import threading
import zipfile

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adllie.ui import library as library_module
from adllie.ui.rendering import Controls, Renderer, list_archive_names
from adllie_arch.errors import UserError
from adllie_model.image_io.photo import Photo
from tests.image_io.dng import write_dng
from tests.photos.conftest import make_dark_image, read_files, run_cli
from tests.ui.conftest import OWNER, restore_files, upload_files, wait_until, write_noisy_photo


def read_pixels(path):
    return np.asarray(Image.open(path), float)


def write_inputs(directory):
    """Write one photo of each kind that takes a different path to its result."""
    pytest.importorskip("rawpy")
    pytest.importorskip("pillow_heif")
    directory.mkdir()
    exif = Image.Exif()
    exif.update({0x0110: "Camera", 0x0112: 6})
    write_noisy_photo(directory / "rotated.jpg", exif=exif)
    write_noisy_photo(directory / "profile.png", icc_profile=imagecodecs.cms_profile("adobergb"))
    write_noisy_photo(directory / "alpha.png", channels=4)
    Photo(make_dark_image(dtype=np.uint16)).save(directory / "deep.tif")
    Photo(make_dark_image(64, 64)).save(directory / "phone.HEIC")
    write_dng(directory / "raw.dng", np.random.default_rng(0).integers(520, 700, (32, 48), np.uint16))
    return sorted(directory.iterdir())


@pytest.mark.parametrize(
    ("library", "controls"),
    [
        ("default", {}),
        ("default", {"exposure": 0.7, "shadows": 1.5, "denoise": 0.6, "strength": 0.8, "strip_metadata": True}),
        ("default", {"strength": 0}),
        ("lol", {"strength": 0.5}),
    ],
    indirect=["library"],
)
def test_downloads_equal_the_files_of_enhance(library, controls, tmp_path, request):
    paths = write_inputs(tmp_path / "inputs")
    flags = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in controls.items()]
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--weights", request.node.callspec.params["library"], *flags)
    expected, renderer = read_files(tmp_path / "out"), Renderer(library.storage)
    entries = restore_files(library, *paths)
    with zipfile.ZipFile(renderer.write_archive(entries, Controls(**controls))) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected
    path = renderer.write_result(entries[-1], Controls(**controls))
    assert path.read_bytes() == expected[path.name]


def test_locked_exposure_equals_that_of_enhance(library, tmp_path):
    paths = write_noisy_photo(tmp_path / "a.png"), write_noisy_photo(tmp_path / "b.png", gain=3)
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--lock-exposure")
    (first, second), renderer = restore_files(library, *paths), Renderer(library.storage)
    locked = renderer.write_result(second, Controls(lock_exposure=first.exposure_reference)).read_bytes()
    assert locked == (tmp_path / "out/b.png").read_bytes() != renderer.write_result(second, Controls()).read_bytes()


def test_reduced_preview_matches_the_download_and_never_runs_the_network(library, tmp_path):
    (entry,) = restore_files(library, write_noisy_photo(tmp_path / "a.png", 120, 180))
    library.engine, renderer = None, Renderer(library.storage)
    for controls in Controls(), Controls(exposure=-1.5, shadows=0.2), Controls(strength=0.4, denoise=0):
        before, after = renderer.write_preview(entry.restored, controls, max_side=90)
        expected = np.asarray(Image.open(renderer.write_result(entry, controls)).reduce(2))
        assert np.abs(read_pixels(after) - expected).mean() < 2
        assert np.abs(read_pixels(before) - np.asarray(Image.open(tmp_path / "a.png").reduce(2))).mean() < 2


def test_preview_has_the_exposure_of_the_download_although_reduction_dims_highlights(library, tmp_path):
    pixels = make_dark_image(128, 128) // 2
    pixels[::8, :64] = 160
    Photo(pixels).save(tmp_path / "a.png")
    (entry,), renderer = restore_files(library, tmp_path / "a.png"), Renderer(library.storage)
    _, after = renderer.write_preview(entry.restored, Controls(), max_side=32)
    expected = read_pixels(renderer.write_result(entry, Controls()))[:, 96:].mean()
    assert read_pixels(after)[:, 24:].mean() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(("channels", "expected_shape"), [(3, (1, 20, 3)), (4, (1, 20, 4))])
def test_preview_of_a_thin_photo_keeps_alpha_and_has_no_metadata(library, tmp_path, channels, expected_shape):
    exif = Image.Exif()
    exif[0x0110] = "Camera"
    (entry,) = restore_files(library, write_noisy_photo(tmp_path / "a.png", 1, 90, channels, exif=exif))
    for path in Renderer(library.storage).write_preview(entry.restored, Controls(), max_side=20):
        assert read_pixels(path).shape == expected_shape and not Image.open(path).getexif()


def test_disk_usage_does_not_grow_with_previews_and_removal_frees_it(library, tmp_path):
    (entry,) = restore_files(library, write_noisy_photo(tmp_path / "a.png"))
    renderer, file_counts = Renderer(library.storage), []
    for index in range(12):
        renderer.write_preview(entry.restored, Controls(), max_side=20 + index)
        renderer.write_result(entry, Controls())
        file_counts.append(len(read_files(library.storage.root)))
    assert file_counts[6] == file_counts[-1]
    library.remove_entry(entry)
    assert not read_files(library.storage.photo_directory) and not library.list_entries(OWNER)


def test_invalid_file_fails_alone_and_its_error_omits_the_temporary_directory(library, tmp_path):
    (tmp_path / "notes.jpg").write_text("text")
    invalid, valid = restore_files(library, tmp_path / "notes.jpg", write_noisy_photo(tmp_path / "a.png"))
    assert invalid.error.startswith("cannot read notes.jpg: it is not an image") and valid.restored
    assert not invalid.source.exists()


def test_photo_over_the_storage_limit_is_refused_before_the_network_runs(library, tmp_path):
    library.engine, library.storage.max_bytes = None, 15_000
    (entry,) = restore_files(library, write_noisy_photo(tmp_path / "a.png"))
    assert entry.error.startswith("cannot enhance a.png: temporary files would exceed")


def test_uploads_over_the_count_limit_are_refused_and_deleted(library, tmp_path, monkeypatch):
    monkeypatch.setattr(library_module, "MAX_PHOTO_COUNT", 2)
    path = write_noisy_photo(tmp_path / "a.png")
    restore_files(library, path)
    with pytest.raises(UserError, match="the limit is 2 photos, and these make 3"):
        upload_files(library, path, path)
    assert len(library.list_entries(OWNER)) == 1 and not read_files(library.storage.gradio_directory)


def test_owner_cannot_find_the_entries_of_another(library, tmp_path):
    (entry,) = restore_files(library, write_noisy_photo(tmp_path / "a.png"))
    assert library.find_entry(OWNER, entry.identifier) is entry
    assert library.find_entry("other", entry.identifier) is None and not library.list_entries("other")


def test_removal_cancels_running_and_queued_entries(library, tmp_path):
    resume, widths = threading.Event(), set()

    def block_network(module, inputs):
        widths.add(inputs[0].shape[-1])
        assert resume.wait(60)

    library.engine.network.register_forward_pre_hook(block_network)
    paths = [write_noisy_photo(tmp_path / f"{width}.png", width=width) for width in (41, 42, 43)]
    running, queued, last = upload_files(library, *paths)
    wait_until(lambda: widths)
    with pytest.raises(UserError, match=r"43\.png is not ready"):
        Renderer(library.storage).write_result(last, Controls())
    library.remove_entry(running)
    library.remove_entry(queued)
    resume.set()
    wait_until(lambda: last.restored)
    assert widths & {41, 42, 43} == {41, 43} and running.restored is None
    assert [path.name for path in library.storage.photo_directory.iterdir()] == [last.identifier]


@given(st.lists(st.sampled_from(["a.jpg", "A.JPG", "b.jpg", "b.jpg.tif"])))
def test_archive_names_are_unique_and_keep_each_file_name(names):
    archive_names = list_archive_names(names)
    assert len({name.casefold() for name in archive_names}) == len(names)
    assert [name.rpartition("/")[2] for name in archive_names] == names


def test_archive_keeps_both_photos_of_one_name(library, tmp_path):
    entries = [restore_files(library, write_noisy_photo(tmp_path / "a.png", width=width))[0] for width in (20, 30)]
    with zipfile.ZipFile(Renderer(library.storage).write_archive(entries, Controls())) as archive:
        widths = {name: Image.open(io.BytesIO(archive.read(name))).width for name in archive.namelist()}
        assert {member.external_attr >> 16 for member in archive.infolist()} == {0o100644}
    assert widths == {"a.png": 20, "2/a.png": 30}
