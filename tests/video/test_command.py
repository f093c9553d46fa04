"""Videos in `adllie enhance`: options, existing results, bad input and interruptions."""

import contextlib
import gc
import itertools
import os
import re
import signal
import struct
import sys
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

from adllie.video import reading
from adllie.video.pipeline import write_video
from adllie_arch import RetinexFormer
from adllie_arch.errors import UserError
from adllie_model.inference.engine import Engine
from tests.image_io.dng import write_dng
from tests.inference.fixtures import PLAIN_PIPELINE, RecordingGain
from tests.photos.conftest import get_error_lines, read_files, run_cli, write_photos
from tests.video.conftest import make_frames, make_noisy_frames, read_pixels, write_clip


@pytest.fixture
def command(triple):
    Path("in").mkdir()
    return "enhance", "in", "-o", "out", "--weights", triple


def test_directory_of_photos_and_videos_resumes(tmp_path, capsys, command):
    write_photos(tmp_path / "in", "trip/b.png")
    write_clip(Path("in/trip/a:b %d.mp4"))
    run_cli(*command, "--skip-videos")
    assert set(read_files(tmp_path / "out")) == {"trip/b.png"}
    run_cli(*command)
    first_files = read_files(tmp_path / "out")
    assert set(first_files) == {"trip/b.png", "trip/a:b %d.mp4"}
    capsys.readouterr()
    run_cli(*command)
    assert "skipped 2 of 2 files" in capsys.readouterr().err
    assert "add --overwrite" in get_error_lines(capsys, *command, "--strength", 0.5)[0]
    assert read_files(tmp_path / "out") == first_files
    first_pixels = read_pixels("./out/trip/a:b %d.mp4").astype(float)
    run_cli(*command, "--overwrite")
    # With AVX-512, x264's output for the same frames varies between runs.
    assert np.abs(read_pixels("./out/trip/a:b %d.mp4") - first_pixels).mean() < 1


def test_relative_name_is_not_a_protocol(triple):
    write_clip(Path("concat:a.mp4"))
    run_cli("enhance", "concat:a.mp4", "-o", "data:out", "--weights", triple)
    assert len(read_pixels("data:out/concat:a.mp4")) == 4


def test_strength_blends_and_zero_copies(tmp_path, enhanced):
    source = write_clip(tmp_path / "a.mp4")
    assert enhanced(source, "--strength", 0).read_bytes() == source.read_bytes()
    for options, gain in (["--strength", 0.5], 2), (["--strength", 0, "--strip-metadata"], 1):
        result = read_pixels(enhanced(source, "--overwrite", *options))
        assert result.mean() == pytest.approx(gain * read_pixels(source).mean(), abs=0.7)


def test_comparison_is_added_to_an_existing_result(tmp_path, enhanced):
    source = write_clip(tmp_path / "a.mp4")
    enhanced(source)
    pixels = np.asarray(Image.open(enhanced(source, "--compare").with_name("a.mp4.compare.jpg")))
    expected = read_pixels(source)[2].mean()
    assert [pixels[:, :48].mean(), pixels[:, -48:].mean()] == pytest.approx([expected, 3 * expected], abs=1.5)


def test_tone_controls_apply_to_every_frame():
    write_clip(Path("a.mkv"), make_noisy_frames([0.6, 1.5]))

    def measure_levels(*options):
        run_cli("enhance", "a.mkv", "-o", "out", "--overwrite", "--denoise", 0, *options)
        return read_pixels("out/a.mkv").mean((1, 2, 3))

    automatic, locked = measure_levels(), measure_levels("--lock-exposure")
    assert automatic[1] == pytest.approx(automatic[0], abs=15)
    assert locked[1] == pytest.approx(automatic[1], abs=1) and locked[0] < automatic[0] - 30
    assert (measure_levels("--exposure", -1) < automatic - 5).all()
    assert (measure_levels("--shadows", 2) > automatic + 2).all()
    measure_levels("--temperature", 1)
    red, _, blue = read_pixels("out/a.mkv").mean((1, 2)).T
    assert (red > blue + 30).all()


def test_locked_exposure_ignores_a_fade_in_and_a_flash():
    write_clip(Path("a.mkv"), make_noisy_frames([0, 0.5, 1, 1.5, 2] + [2.5] * 5 + [8, 2.5]))
    write_clip(Path("b.mkv"), make_noisy_frames([2.5]))
    run_cli("enhance", "a.mkv", "-o", "out", "--denoise", 0, "--lock-exposure")
    run_cli("enhance", "b.mkv", "-o", "out", "--denoise", 0)
    assert read_pixels("out/a.mkv")[-1].mean() == pytest.approx(read_pixels("out/b.mkv").mean(), abs=3)


def test_exposure_locked_to_a_dark_raw_photo_is_the_same_for_a_video_and_a_photo():
    pytest.importorskip("rawpy")
    write_dng(Path("a.dng"), np.random.default_rng(0).integers(515, 530, (32, 32)))
    write_clip(Path("b.mkv"), np.full((2, 32, 32, 3), 8, np.uint8))
    Image.new("RGB", (32, 32), (8, 8, 8)).save("c.png")
    run_cli("enhance", "a.dng", "b.mkv", "c.png", "-o", "out", "--lock-exposure", "--denoise", 0)
    assert read_pixels("out/b.mkv").mean() == pytest.approx(np.mean(Image.open("out/c.png")), abs=8)


def assert_refused(capsys, command, message):
    (line,) = get_error_lines(capsys, *command)
    assert message in line
    assert not read_files(Path("out"))


@pytest.mark.parametrize(("transfer", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_refused_by_name(capsys, command, transfer, name):
    write_clip(Path("in/a.mov"), pixel_format="yuv420p10le", color_trc=transfer)
    assert_refused(capsys, command, name)


def test_dolby_vision_is_refused_by_name(capsys, command):
    content = write_clip(Path("in/a.mov"), sample_aspect_ratio=1).read_bytes()
    start = content.rindex(b"pasp")  # an atom of 8 bytes, which becomes a configuration record of profile 8
    Path("in/a.mov").write_bytes(content[:start] + b"dvvC\x01\x00\x10\x25\x40\0\0\0" + content[start + 12 :])
    assert_refused(capsys, command, "Dolby Vision")


def list_packet_ends(path):
    with av.open(path) as container:
        return [packet.pos + packet.size for packet in container.demux() if packet.size]


@pytest.mark.parametrize("is_between_packets", [False, True])
@pytest.mark.parametrize(
    ("name", "container_options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_truncated_video_is_refused(capsys, command, name, container_options, is_between_packets):
    path = write_clip(Path("in", name), make_noisy_frames([1] * 4), container_options=container_options)
    os.truncate(path, list_packet_ends(path)[2] - 50 * (not is_between_packets))
    assert_refused(capsys, command, "copy it again")


@pytest.mark.parametrize("name", ["a.mov", "a.mp4", "a.avi", "a.mkv"])
def test_truncation_at_any_offset_is_refused_or_loses_no_packet(name):
    def count_packets(info):
        return [track.packet_count for track in (info.video, *info.other_tracks)]

    path = write_clip(Path(name), audio_codecs=["aac"])
    expected_counts = count_packets(reading.probe_video(path))
    for size in range(path.stat().st_size - 1, 0, -37):
        os.truncate(path, size)
        with contextlib.suppress(UserError):
            assert count_packets(reading.probe_video(path)) == expected_counts


def test_video_cut_before_the_index_of_its_audio_is_refused(capsys, command):
    path = write_clip(Path("in/a.mov"), audio_codecs=["pcm_s16le"])
    os.truncate(path, path.read_bytes().rindex(b"trak") - 4)
    assert_refused(capsys, command, "copy it again")


def test_trailer_that_is_not_a_box_is_not_damage(tmp_path, enhanced):
    path = write_clip(tmp_path / "a.mp4")
    path.write_bytes(path.read_bytes() + b"a camera's own trailer")
    assert len(read_pixels(enhanced(path))) == 4


def test_result_whose_audio_timing_differs_is_refused(capsys, command):
    """FFmpeg times E-AC-3 in AVI by packets when it encodes, and by bytes when it copies."""
    write_clip(Path("in/a.avi"), audio_codecs=["eac3"])
    assert_refused(capsys, command, "would lose the timing of audio track 1")


def test_typescript_in_a_directory_is_not_a_video(tmp_path, command):
    for name, text in {"index.ts": "export {};", "module.mts": "Gallery.show();", "empty.ts": ""}.items():
        Path("in", name).write_text(text)
    write_clip(Path("in/a.ts"))
    run_cli(*command)
    assert set(read_files(tmp_path / "out")) == {"a.ts"}


@pytest.mark.parametrize("name", ["setup.py", "requirements-dev.txt"])
def test_declared_pyav_excludes_versions_without_the_used_api(name):
    requirement = Requirement(re.search(r"\bav>=[\d.]+", (Path(__file__).parents[2] / name).read_text("utf-8"))[0])
    assert av.__version__ in requirement.specifier and "19.1.0" not in requirement.specifier


@pytest.mark.parametrize(("codec", "strength"), [("libx264", 0), ("libx265", 1)])
def test_corrupt_last_frame_is_refused(capsys, command, codec, strength):
    path = write_clip(Path("in/a.mp4"), make_noisy_frames([1] * 4), codec=codec)
    content, start = path.read_bytes(), list_packet_ends(path)[2]
    path.write_bytes(content[:start] + bytes(512) + content[start + 512 :])
    assert_refused(capsys, (*command, "--strength", strength), "damaged")
    with pytest.raises(reading.DamagedVideoError):  # without the pass that precedes enhancing on a CPU
        write_video(Engine(RecordingGain(), "cpu"), reading.probe_video(path), Path("b.mp4"), PLAIN_PIPELINE, list)


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile .real.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n.real.ts\n", ""]
)
def test_playlist_is_not_followed(capsys, command, text):
    write_clip(Path("in/.real.ts"))
    Path("in/a.mp4").write_text(text)
    assert_refused(capsys, command, "is not a complete MP4")


def test_oversized_frames_are_refused(capsys, command):
    content = write_clip(Path("in/a.mov"), codec="prores_ks", pixel_format="yuv422p10le").read_bytes()
    Path("in/a.mov").write_bytes(content.replace(struct.pack(">HH", 48, 32), struct.pack(">HH", 9600, 7200)))
    assert_refused(capsys, command, "9600x7200")


def test_failed_video_does_not_stop_the_others(tmp_path, capsys, command):
    Path("in/a.mp4").touch()
    write_clip(Path("in/b.mp4"))
    assert "1 of 2 files failed" in get_error_lines(capsys, *command)[-1]
    assert set(read_files(tmp_path / "out")) == {"b.mp4"}


def test_missing_pyav_is_one_line(tmp_path, capsys, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "av", None)
    write_clip(Path("in/a.mp4"))
    assert_refused(capsys, command, "pip install av")
    write_photos(tmp_path / "in", "b.png")
    run_cli(*command)
    assert "pip install av" in capsys.readouterr().err
    assert set(read_files(tmp_path / "out")) == {"b.png"}


def test_signal_leaves_no_file_and_no_thread(tmp_path, command):
    write_clip(Path("in/a.mp4"), make_frames(12))
    call_indices = itertools.count()

    def send_signal(module, inputs):
        if isinstance(module, RetinexFormer) and next(call_indices) == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    threads = set(threading.enumerate())
    with register_module_forward_pre_hook(send_signal), pytest.raises(SystemExit) as exit_info:
        run_cli(*command)
    assert exit_info.value.code == 128 + signal.SIGTERM
    assert not read_files(tmp_path / "out")
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_a_user_error():
    info = reading.probe_video(write_clip(Path("a.mkv")))
    with pytest.raises(ValueError, match=r"cannot write .*No space left"):
        write_video(Engine(RecordingGain(), "cpu"), info, Path("/dev/full"), PLAIN_PIPELINE, lambda: None)


def test_live_frame_count_does_not_grow_with_length():
    """Garbage collection is off, as it is not triggered by the size of a frame that a reference cycle holds."""
    info, counts = reading.probe_video(write_clip(Path("a.mp4"), make_frames(80))), []
    frame_numbers = iter(range(80))

    def count_live_frames():
        if next(frame_numbers) in (10, 70):
            counts.append(sum(type(value) is av.VideoFrame for value in gc.get_objects()))

    gc.disable()
    try:
        write_video(Engine(RecordingGain(), "cpu"), info, Path("b.mp4"), PLAIN_PIPELINE, count_live_frames)
    finally:
        gc.enable()
    assert 0 < counts[1] < counts[0] + 10
