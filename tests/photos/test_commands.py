import functools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from adllie.photos import batch
from adllie.photos.output_plan import find_photos, plan_jobs
from adllie_arch import Defended, FourLLIEPlus, LEDNet, registry
from adllie_arch.defence.predictor import unit_to_noise
from adllie_model.host import dependency
from adllie_model.inference.engine import Engine
from tests.conftest import ROOT
from tests.inference.fixtures import PLAIN_PIPELINE
from tests.photos.conftest import (
    build_gain_network,
    get_error_lines,
    make_dark_image,
    read_files,
    run_cli,
    write_photos,
)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_directory_keeps_names_and_skips_ignored_files(tmp_path, capsys, triple):
    names = ["A.PNG", "a.jpg", "trip 2.0/夜 v1.2.Png", "trip 2.0/ليل/-x.png", os.fsdecode(b"caf\xe9\x1b.png")]
    write_photos(
        tmp_path / "in", *names, "._A.PNG", "__MACOSX/b.png", "Thumbs.db", "a.xmp", "layers.PSD", "a.jpg.compare.jpg"
    )
    run_cli("enhance", "in", "-o", "out", "--weights", triple)
    assert set(read_files(tmp_path / "out")) == set(names)
    captured = capsys.readouterr()
    assert len(captured.out.splitlines()) == len(names)
    assert "\x1b" not in captured.out
    assert ["layers.PSD" in line for line in captured.err.splitlines()] == [True]


def test_corrupt_files_are_reported_and_others_are_written(tmp_path, capsys, triple):
    write_photos(tmp_path / "in", "a.png", "z.png")
    corrupt_names = ["empty.jpg", "text.png", *(f"cut.{suffix}" for suffix in ("jpg", "png", "tif", "webp", "bmp"))]
    (tmp_path / "in/empty.jpg").touch()
    (tmp_path / "in/text.png").write_text("text")
    for path in (tmp_path / "in" / name for name in corrupt_names[2:]):
        Image.effect_noise((64, 64), 50).save(path)
        path.write_bytes(path.read_bytes()[:1000])
    *lines, summary = get_error_lines(capsys, "enhance", "in", "absent.png", "-o", "out", "--weights", triple)
    assert all(name in line for name, line in zip([*sorted(corrupt_names), "absent.png"], lines, strict=True))
    assert "8 of 10" in summary
    assert set(read_files(tmp_path / "out")) == {"a.png", "z.png"}


def test_a_failed_write_leaves_no_file(tmp_path, capsys, monkeypatch, triple):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_photos(tmp_path, "a.png")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    (line,) = get_error_lines(capsys, "enhance", "a.png", "-o", "out", "--weights", triple)
    assert "a.png: No space" in line
    assert not read_files(tmp_path / "out")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("enhance in -o in --overwrite", "is an input"),
        ("enhance in/a.png -o link --overwrite", "is an input"),
        ("enhance in other -o out", "a separate -o directory"),
        ("enhance in -o bright.png", "-o must be a directory"),
        ("enhance in/a.png -o link/a.png --overwrite", "is the input itself"),
        ("enhance other/a.png -o in/a.png", "already exists"),
        ("enhance in/a.png -o bright.gif", "cannot write a photo as '.gif'"),
        ("enhance in/a.png -o bright.png --format jpg", "contradicts"),
        ("enhance in -o out --quality 80", "no result is one"),
        ("enhance empty -o out", "there is no JPEG"),
        ("enhance in -o out --strength 2", "from 0 to 1"),
        ("enhance in -o out --weights absent.pth", "absent.pth"),
        ("enhance in -o out --weights in/a.png", "damaged"),
        ("enhance in -o out --weights TRIPLE --device cuda:99", "is unavailable"),
        ("enhance in -o out --weights TRIPLE --set colour=red", "colour"),
        ("enhance in -o out --weights TRIPLE --set weights=1", "no network has a setting 'weights'"),
        ("enhance in -o out --weights TRIPLE --set connection=maybe", "'maybe'"),
        ("enhance in -o out --weights TRIPLE --set connection=no", "does not accept"),
        ("enhance in -o out --weights TRIPLE --set n_feat=[", "KEY=VALUE"),
        ("noise in --weights TRIPLE", "no noise predictor"),
        ("export -o in/a.png", "end it in .onnx"),
    ],
)
def test_user_error_is_one_line_and_writes_nothing(tmp_path, capsys, triple, command_line, message):
    write_photos(tmp_path, "in/a.png", "other/A.png")
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "empty").mkdir()
    before = read_files(tmp_path)
    (line,) = get_error_lines(
        capsys, *(triple if argument == "TRIPLE" else argument for argument in command_line.split())
    )
    assert message in line
    assert read_files(tmp_path) == before


def test_strength_and_compare(tmp_path, enhanced):
    Image.fromarray(make_dark_image()).save(jpeg := tmp_path / "a.jpg")
    assert enhanced(jpeg, "--strength", 0).read_bytes() == jpeg.read_bytes()
    write_photos(tmp_path, "a.png")
    np.testing.assert_array_equal(
        Image.open(enhanced(tmp_path / "a.png", "--strength", 0.5, "--compare")), 2 * make_dark_image()
    )
    comparison = np.asarray(Image.open("out/a.png.compare.jpg"))
    assert np.abs(comparison[:, :26] - make_dark_image().astype(int)).mean() < 2
    assert np.abs(comparison[:, -26:] - 2 * make_dark_image().astype(int)).mean() < 2


def test_reading_and_writing_overlap_the_network(tmp_path, monkeypatch):
    """The barrier times out unless a read, a forward pass and a write are in progress at the same time."""
    write_photos(tmp_path, "0.png", "1.png", "2.png")
    barrier, engine, errors = threading.Barrier(3, timeout=30), Engine(build_gain_network(3)), []

    def wrap_with_barrier(function, call_index):
        calls = iter(range(3))

        def wrapper(*arguments):
            if next(calls) == call_index:
                barrier.wait()
            return function(*arguments)

        return wrapper

    monkeypatch.setattr(batch, "read_photo", wrap_with_barrier(batch.read_photo, 2))
    monkeypatch.setattr(engine.network, "forward", wrap_with_barrier(engine.network.forward, 1))
    monkeypatch.setattr(batch, "write_output", wrap_with_barrier(batch.write_output, 0))
    jobs = plan_jobs(find_photos([tmp_path])[0], tmp_path / "out", str, overwrite=False).jobs
    batch.enhance_files(engine, jobs, PLAIN_PIPELINE, float, lambda job, error: errors.append(error))
    assert errors == [None] * 3


def test_set_supplies_options_missing_from_checkpoint(tmp_path, capsys):
    write_photos(tmp_path, "a.png")
    network = LEDNet([4, 4, 4, 4], connection=True, value_range="signed").eval()
    torch.save({"params": network.state_dict()}, "w.pth")
    run_cli("enhance", "a.png", "-o", "out", "--weights=w.pth", "--set=value_range=signed", "--set=connection=true")
    expected = (
        network(torch.from_numpy(make_dark_image() / np.float32(255)).permute(2, 0, 1)[None])[0]
        .detach()
        .permute(1, 2, 0)
    )
    np.testing.assert_allclose(Image.open("out/a.png"), 255 * expected.clamp(0, 1), atol=0.51)
    assert "--set value_range" in get_error_lines(capsys, "enhance", "a.png", "-o", "other", "--weights", "w.pth")[-1]


def test_noise_equals_untiled_estimate(capsys):
    network = FourLLIEPlus().requires_grad_(False)
    network.defence.predictor.head[0].weight.mul_(300)  # so that the estimate depends on the image
    torch.save(network.state_dict(), "w.pth")
    pixels = np.random.default_rng(0).integers(2 * make_dark_image(531, 1030), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    run_cli("noise", "a.png", "--weights", "w.pth", "--json")
    estimate = network.estimate_noise(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    shot, read = (pytest.approx(value, rel=1e-4) for value in unit_to_noise(estimate)[0].tolist())
    weights = network.describe_noise(estimate)["gate_weights"][0].tolist()
    gates = [pytest.approx({"gaussian": gaussian, "poisson": poisson}, rel=1e-4) for gaussian, poisson in weights]
    assert json.loads(capsys.readouterr().out) == [{"path": "a.png", "shot": shot, "read": read, "gates": gates}]


@pytest.mark.parametrize("source", ["registry", "basicsr"])
def test_enhance_loads_defended_checkpoint(tmp_path, monkeypatch, source):
    """A BasicSR architecture is registered only once the command has imported BasicSR."""

    def build_module(width):
        return torch.nn.Sequential(torch.nn.Conv2d(3, width, 1), torch.nn.Conv2d(width, 3, 1))

    monkeypatch.setattr(registry, "_user_factories", {})
    register_module = functools.partial(registry.register_network, build_module, "TwoConvolutions")
    monkeypatch.setattr(dependency, "import_basicsr", register_module if source == "basicsr" else pytest.fail)
    if source == "registry":
        register_module()
    network = Defended(build_module(4), sites="0").eval().requires_grad_(False)
    config = {"type": "Defended", "network": {"type": "TwoConvolutions", "width": 4}, "sites": "0"}
    torch.save({"params": network.state_dict(), "adllie": {"format": 1, "network": config}}, "w.pth")
    write_photos(tmp_path, "a.png")
    run_cli("enhance", "a.png", "-o", "out", "--weights", "w.pth")
    expected = network(torch.from_numpy(make_dark_image()).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0)
    np.testing.assert_allclose(Image.open("out/a.png"), 255 * expected.clamp(0, 1), atol=0.51)


def test_enhance_imports_no_slow_module(tmp_path, triple):
    write_photos(tmp_path, "a.png")
    script = f"""
import sys, adllie.cli
adllie.cli.main(["enhance", "a.png", "-o", "out", "--weights", {str(triple)!r}])
imported = {{"torchvision", "pydantic", "scipy", "sympy", "torch._dynamo"}} & set(sys.modules)
assert not imported, imported
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
