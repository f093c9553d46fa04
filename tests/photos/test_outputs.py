"""Existing outputs, interrupted runs and concurrent runs."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from adllie.photos import batch
from adllie.photos.manifest import MANIFEST_NAME
from adllie_model.files import open_atomic, remove_partial_files
from tests.photos.conftest import build_gain_network, get_error_lines, read_files, run_cli, write_photos

ATTACK = ("attack", "--shot", "3e-3", "--read", "1e-3")


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "in", "a.png", "trip/b.png")


@pytest.fixture
def command(triple):
    shutil.copy(triple, "w.pth")
    return "enhance", "in", "-o", "out", "--weights", "w.pth"


def test_rerun_writes_only_missing_outputs(capsys, command):
    run_cli(*command)
    Path("out/trip/b.png").unlink()
    os.utime("in/a.png", (0, 0))
    capsys.readouterr()
    run_cli(*command, "--memory", 1)
    assert capsys.readouterr().out.split() == [str(Path("out/trip/b.png"))]
    run_cli(*command, "--compare")
    assert [line.endswith(".compare.jpg") for line in capsys.readouterr().out.split()] == [True, True]
    comparison = np.asarray(Image.open("out/a.png.compare.jpg"))
    assert comparison[:, -26:].mean() == pytest.approx(3 * comparison[:, :26].mean(), rel=0.05)


def test_moved_directories_stay_up_to_date(capsys, command):
    run_cli(*command)
    Path("in/trip").rename("source")
    Path("out/trip").rename("result")
    run_cli("enhance", "source", "-o", "result", "--weights", "w.pth")
    assert "skipped 1 of 1" in capsys.readouterr().err
    assert set(Path("result", MANIFEST_NAME).read_text()) <= set("0123456789abcdef\n")


@pytest.mark.parametrize("change", ["input", "output", "weights", "manifest", "--strength=0.5", "--strip-metadata"])
def test_output_of_other_provenance_is_kept_and_reported(tmp_path, capsys, command, change):
    run_cli(*command)
    if change in ("input", "output"):
        Image.new("RGB", (26, 18), (9, 9, 9)).save("in/a.png" if change == "input" else "out/a.png")
    elif change == "weights":
        torch.save(build_gain_network(2).state_dict(), "w.pth")
    elif change == "manifest":
        Path("out", MANIFEST_NAME).write_bytes(b"\xff\0 truncated")
    else:
        command += (change,)
    write_photos(tmp_path / "in", "new.png")
    before = read_files(tmp_path / "out")
    assert any("a.png exists" in line and "--overwrite" in line for line in get_error_lines(capsys, *command))
    after = read_files(tmp_path / "out")
    assert after.pop("new.png") and after == before
    run_cli(*command, "--overwrite")
    run_cli(*command)
    assert "skipped 3 of 3" in capsys.readouterr().err


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("strength", [1, 0.5])
def test_concurrent_result_is_never_replaced(tmp_path, capsys, monkeypatch, command, strength, has_hard_links):
    """Another run, at `strength`, finishes between this run's planning and its first write."""

    def enhance_after_other_run(*arguments, enhance_files=batch.enhance_files):
        monkeypatch.setattr(batch, "enhance_files", enhance_files)
        run_cli(*command, "--strength", strength)
        other_files.update(read_files(tmp_path / "out"))
        batch.enhance_files(*arguments)

    def raise_permission_error(*arguments):
        raise PermissionError

    other_files = {}
    monkeypatch.setattr(batch, "enhance_files", enhance_after_other_run)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    if strength == 1:
        run_cli(*command)
    else:
        assert "2 of 2 photos failed" in get_error_lines(capsys, *command)[-1]
    assert read_files(tmp_path / "out") == other_files


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("is_attack", [False, True])
def test_signal_during_write_leaves_no_partial_file(tmp_path, monkeypatch, command, signal_number, is_attack):
    command = (*ATTACK, "in", "-o", "out") if is_attack else command
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(os, "fsync", lambda descriptor: os.kill(os.getpid(), signal_number))
        run_cli(*command)
    assert signal.signal(signal_number, previous_handler) is signal.default_int_handler
    assert exit_info.value.code == 128 + signal_number
    assert not list(tmp_path.rglob("*.partial"))
    run_cli(*command)
    assert set(read_files(tmp_path / "out")) == {"a.png", "trip/b.png"}


def test_only_stale_partial_files_are_removed(tmp_path, command):
    write_photos(tmp_path / "out", ".1f.partial", "trip/.2e.partial", ".download.partial")
    with open_atomic(tmp_path / "out/live.bin") as file:
        file.write(b"content")
        run_cli(*command)
        remove_partial_files(tmp_path / "out")
    assert set(read_files(tmp_path / "out")) == {"a.png", "trip/b.png", ".download.partial", "live.bin"}


def test_attack_keeps_an_existing_file_unless_overwrite(capsys):
    Path("noisy.png").write_bytes(b"existing")
    (line,) = get_error_lines(capsys, *ATTACK, "in/a.png", "-o", "noisy.png")
    assert "noisy.png already exists" in line
    assert Path("noisy.png").read_bytes() == b"existing"
    run_cli(*ATTACK, "in/a.png", "-o", "noisy.png", "--overwrite")
    assert Image.open("noisy.png").size == (26, 18)
    assert not Path(MANIFEST_NAME).exists()


def test_attack_gives_each_photo_of_a_directory_its_own_reproducible_noise(tmp_path, capsys):
    run_cli(*ATTACK, "in", "-o", "first", "--seed", 1)
    first = read_files(tmp_path / "first")
    assert first["a.png"] != first["trip/b.png"]
    Path("in/a.png").unlink()
    run_cli(*ATTACK, "in", "-o", "second_0.003", "--seed", 1)
    assert read_files(tmp_path / "second_0.003") == {"trip/b.png": first["trip/b.png"]}
    run_cli(*ATTACK, "in", "-o", "first", "--seed", 1)
    assert "--overwrite" in get_error_lines(capsys, *ATTACK, "in", "-o", "first", "--seed", 2)[-1]
    assert read_files(tmp_path / "first") == first


def test_result_that_version_0_3_recorded_is_up_to_date(tmp_path, capsys):
    """The manifest's line is from that version, for this input, this result and the `lol` weights."""
    source, output = tmp_path / "a.ppm", tmp_path / "out"
    source.write_bytes(b"P6 1 1 255 abc")
    output.mkdir()
    (output / "a.ppm").write_bytes(b"P6\n1 1\n255\n\x85\x86\x85")
    (output / MANIFEST_NAME).write_text("70a41b9f3efd6bd4f530d42f8e725b3eb2cfef7e9ac40e26294267284f8c4f7c")
    run_cli("enhance", source, "-o", output, "--weights", "lol", "--strength", 0.5)
    assert "skipped 1 of 1" in capsys.readouterr().err
