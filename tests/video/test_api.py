"""`adllie.enhance_video`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import adllie
from tests.photos.conftest import build_gain_network, read_files, run_cli
from tests.video.conftest import make_frames, make_noisy_frames, read_pixels, write_clip


def test_result_equals_that_of_the_command_and_every_frame_is_reported():
    source, calls = write_clip(Path("a.mkv"), make_noisy_frames([1] * 3), codec="ffv1"), []
    adllie.enhance_video(
        "a.mkv", "new/b.mkv", exposure=-1, lock_exposure=True, progress_callback=lambda *counts: calls.append(counts)
    )
    run_cli("enhance", source, "-o", "c.mkv", "--exposure", -1, "--lock-exposure")
    np.testing.assert_array_equal(read_pixels("new/b.mkv"), read_pixels("c.mkv"))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("source", "destination", "overwrite", "message"),
    [
        ("a.mp4", "a.mp4", True, "is the input itself"),
        ("a.mp4", "b.mp4", False, "already exists"),
        ("a.mp4", "c.mkv", False, "keeps its container"),
        ("b.mp4", "c.mp4", False, "is not a complete MP4"),
        ("missing.mp4", "b.mp4", True, "missing.mp4"),
    ],
)
def test_bad_paths_are_refused_and_change_no_file(tmp_path, source, destination, overwrite, message):
    write_clip(Path("a.mp4"))
    Path("b.mp4").write_text("not a video")
    files = read_files(tmp_path)
    with pytest.raises(adllie.UserError, match=message):
        adllie.enhance_video(source, destination, overwrite=overwrite)
    assert read_files(tmp_path) == files


def test_exception_in_the_callback_keeps_the_existing_file(tmp_path):
    source, network = write_clip(Path("a.mp4"), make_frames(12)), build_gain_network(2)
    Path("b.mp4").write_text("an earlier result")
    files = read_files(tmp_path)
    with pytest.raises(ZeroDivisionError):
        adllie.enhance_video(
            source, "b.mp4", network, overwrite=True, progress_callback=lambda count, _: 1 / (count - 2)
        )
    assert read_files(tmp_path) == files
    adllie.enhance_video(source, "b.mp4", network, overwrite=True)
    assert read_pixels("b.mp4").mean() == pytest.approx(2 * read_pixels(source).mean(), abs=1)


def test_missing_pyav_is_a_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(adllie.UserError, match="pip install av"):
        adllie.enhance_video("a.mp4", "b.mp4")
