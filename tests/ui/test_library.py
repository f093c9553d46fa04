"""Uploads, previews and downloads, through the server's API."""

import io
import threading
import zipfile

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from adllie_model.image_io.photo import Photo
from adllie_model.inference.engine import Engine
from tests.image_io.dng import write_dng
from tests.photos.conftest import build_gain_network, make_dark_image, read_files, run_cli
from tests.ui.conftest import Client, wait_until, write_noisy_photo


def open_image(client, route, **controls):
    return Image.open(io.BytesIO(client.get_content(route, **controls)))


def read_pixels(client, route, **controls):
    return np.asarray(open_image(client, route, **controls), float)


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
        ("default", {"exposure": 0.7, "shadows": 1.5, "denoise": 0.6, "strength": 0.8, "strip_metadata": 1}),
        ("default", {"strength": 0}),
        ("lol", {"strength": 0.5}),
    ],
    indirect=["library"],
)
def test_downloads_equal_the_files_of_enhance(library, client, controls, tmp_path, request):
    paths = write_inputs(tmp_path / "inputs")
    flags = ["--strip-metadata" if key == "strip_metadata" else f"--{key}={value}" for key, value in controls.items()]
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--weights", request.node.callspec.params["library"], *flags)
    expected, routes = read_files(tmp_path / "out"), client.restore_files(*paths)
    with zipfile.ZipFile(io.BytesIO(client.get_content("archive", **controls))) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected
    assert client.get_content(f"{routes[-1]}/result", **controls) == expected[paths[-1].name]


def test_locked_exposure_equals_that_of_enhance(client, tmp_path):
    paths = write_noisy_photo(tmp_path / "a.png"), write_noisy_photo(tmp_path / "b.png", gain=3)
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--lock-exposure")
    route = f"{client.restore_files(*paths)[1]}/result"
    assert client.get_content(route, lock_exposure=1) == (tmp_path / "out/b.png").read_bytes()
    assert client.get_content(route, lock_exposure=1) != client.get_content(route)


def test_reduced_preview_matches_the_download_and_never_runs_the_network(library, client, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.server.REDUCED_SIDE", 90)
    (route,) = client.restore_files(write_noisy_photo(tmp_path / "a.png", 120, 180))
    library.engine.network.register_forward_pre_hook(lambda *_: pytest.fail("the network ran again"))
    for controls in {}, {"exposure": -1.5, "shadows": 0.2}, {"strength": 0.4, "denoise": 0}, {"strength": 0}:
        expected = np.asarray(open_image(client, f"{route}/result", **controls).reduce(2))
        assert np.abs(read_pixels(client, f"{route}/preview", **controls) - expected).mean() < 2


def test_preview_has_the_exposure_of_the_download_although_reduction_dims_highlights(client, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.server.REDUCED_SIDE", 32)
    pixels = make_dark_image(128, 128) // 2
    pixels[::8, :64] = 160
    Photo(pixels).save(tmp_path / "a.png")
    (route,) = client.restore_files(tmp_path / "a.png")
    expected = read_pixels(client, f"{route}/result")[:, 96:].mean()
    assert read_pixels(client, f"{route}/preview")[:, 24:].mean() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("channels", [3, 4])
def test_preview_of_a_thin_photo_keeps_alpha_and_has_no_metadata(client, tmp_path, monkeypatch, channels):
    monkeypatch.setattr("adllie.ui.server.REDUCED_SIDE", 20)
    exif = Image.Exif()
    exif[0x0110] = "Camera"
    (route,) = client.restore_files(write_noisy_photo(tmp_path / "a.png", 1, 90, channels, exif=exif))
    for strength in 0, 1:
        image = open_image(client, f"{route}/preview", strength=strength)
        assert np.asarray(image).shape == (1, 20, channels) and not image.getexif()


class MpsEngine:
    """Reports the MPS device, and runs on the CPU."""

    device = torch.device("mps")

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="relies on MPS operators raising an error")
def test_only_the_networks_thread_uses_mps(library, client, tmp_path):
    """MPS operators in two threads abort the process: pytorch/pytorch#197805."""
    path = write_noisy_photo(tmp_path / "a.png")
    (cpu_route,) = client.restore_files(path)
    library.engine = MpsEngine(library.engine)
    (mps_route,) = client.restore_files(path)
    for kind in "preview", "result":
        assert client.get_content(f"{mps_route}/{kind}") == client.get_content(f"{cpu_route}/{kind}")


def test_previews_and_downloads_leave_no_files_and_removal_frees_the_rest(library, client, tmp_path):
    (route,) = client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    expected = read_files(library.directory)
    for request_route in f"{route}/preview", f"{route}/result", "archive":
        client.get_content(request_route)
    assert read_files(library.directory) == expected
    client.get_content(route, method="DELETE")
    assert not list(library.directory.iterdir()) and not client.list_photos()


def test_invalid_file_fails_alone_and_its_error_omits_the_temporary_directory(library, client, tmp_path):
    (tmp_path / "notes.jpg").write_text("text")
    client.restore_files(tmp_path / "notes.jpg", write_noisy_photo(tmp_path / "a.png"))
    invalid, valid = client.list_photos()
    assert invalid["message"].startswith("cannot read notes.jpg: it is not an image") and valid["state"] == "done"
    assert [path.name for path in library.directory.iterdir()] == [valid["id"]]


def test_photo_over_the_storage_limit_is_refused_before_the_network_runs(library, client, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.library.MAX_STORAGE_BYTES", 15_000)
    library.engine = None
    client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    assert client.list_photos()[0]["message"].startswith("cannot enhance a.png: temporary files would exceed")


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_PHOTO_COUNT", 2), ("MAX_STORAGE_BYTES", 90_000)])
def test_only_a_closed_pages_photos_are_evicted_and_only_at_a_limit(client, tmp_path, monkeypatch, limit_name, limit):
    monkeypatch.setattr(f"adllie.ui.library.{limit_name}", limit)
    monkeypatch.setattr("adllie.ui.library.OWNER_TIMEOUT_SECONDS", 600)
    path, other_client = write_noisy_photo(tmp_path / "a.png"), Client(client.port, "other")
    _, newest_route = client.restore_files(path, path)
    response = other_client.send_request("photos", "POST", bytes(20_000), name="b.png")
    assert response.status == 400 and b"remove some photos" in response.content and len(client.list_photos()) == 2

    monkeypatch.setattr("adllie.ui.library.OWNER_TIMEOUT_SECONDS", 0)
    other_client.restore_files(path)
    assert [photo["state"] for photo in other_client.list_photos()] == ["done"]
    assert [f"photos/{photo['id']}" for photo in client.list_photos()] == [newest_route]


def test_owner_cannot_access_the_photos_of_another(client, tmp_path):
    (route,) = client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    other_client = Client(client.port, "other")
    for request in (f"{route}/preview", "GET"), (f"{route}/result", "GET"), (route, "DELETE"):
        assert other_client.send_request(*request).status == 404
    assert not other_client.list_photos() and client.list_photos()


def test_removal_cancels_running_and_queued_photos(library, client, tmp_path):
    resume, widths = threading.Event(), set()

    def block_network(module, inputs):
        widths.add(inputs[0].shape[-1])
        assert resume.wait(60)

    library.engine.network.register_forward_pre_hook(block_network)
    paths = [write_noisy_photo(tmp_path / f"{width}.png", width=width) for width in (41, 42, 43)]
    running, queued, last = map(client.upload_file, paths)
    wait_until(lambda: widths)
    assert b"43.png is not ready" in client.send_request(f"{last}/result").content
    assert client.send_request("archive").status == 400
    for route in running, queued:
        client.get_content(route, method="DELETE")
    resume.set()
    client.restore_files()
    assert widths & {41, 42, 43} == {41, 43}
    assert [f"photos/{path.name}" for path in library.directory.iterdir()] == [last]


def test_archive_keeps_every_photo_of_one_name(client, tmp_path):
    for name, width in ("a.png", 20), ("a.png", 30), ("A.PNG", 40):
        client.restore_files(write_noisy_photo(tmp_path / name, width=width))
    with zipfile.ZipFile(io.BytesIO(client.get_content("archive"))) as archive:
        widths = {name: Image.open(io.BytesIO(archive.read(name))).width for name in archive.namelist()}
        assert {member.external_attr >> 16 for member in archive.infolist()} == {0o100644}
    assert widths == {"a.png": 20, "2/a.png": 30, "3/A.PNG": 40}


def test_draft_engine_restores_only_the_reduced_copy(library, client, tmp_path, monkeypatch):
    for name, value in ("MIN_DRAFT_PIXELS", 1), ("DRAFT_SIDE", 16):
        monkeypatch.setattr(f"adllie.ui.library.{name}", value)
    network, widths = build_gain_network(2), []
    network.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].shape[-1]))
    library.draft_engine = Engine(network, "cpu")
    client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    assert (set(widths), client.list_photos()[0]["state"]) == ({16}, "done")


@pytest.mark.parametrize("raw_levels", [(520, 700), (600, 12000), None], ids=["dark raw", "bright raw", "grey"])
def test_preview_has_the_tone_curve_and_color_mode_of_the_download(client, tmp_path, raw_levels):
    if raw_levels:
        pytest.importorskip("rawpy")
        write_dng(path := tmp_path / "a.dng", np.tile(np.geomspace(*raw_levels, 48).astype(np.uint16), (32, 1)))
    else:
        Image.fromarray(make_dark_image(channels=1)).save(path := tmp_path / "a.png")
    (route,) = client.restore_files(path)
    preview, result = (open_image(client, f"{route}/{kind}", temperature=1) for kind in ("preview", "result"))
    assert np.abs(np.asarray(preview.convert("RGB"), float) - np.asarray(result.convert("RGB"))).mean() < 2
