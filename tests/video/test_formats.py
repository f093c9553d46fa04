"""What a video's result keeps from its input."""

import dataclasses
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from hypothesis import given
from hypothesis import strategies as st

from adllie.video.pipeline import read_middle_frame
from adllie.video.pixels import FrameFormat
from tests.video.conftest import (
    decode_frames,
    join_clips,
    make_frames,
    make_noisy_frames,
    read_packets,
    read_pixels,
    write_clip,
)

LIMITED, FULL = 1, 2
INTERLACED = {"flags": "+ildct"}
BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": LIMITED}


def describe_video(path):
    with av.open(path) as container:
        stream, frame = container.streams.video[0], next(container.decode(video=0))
        tags = frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range == FULL
        return container.format.name, frame.width, frame.height, tags, stream.sample_aspect_ratio or 1


@pytest.mark.parametrize(
    ("name", "fields", "size", "expected_codec", "expected_format"),
    [
        ("a.mp4", {"sample_aspect_ratio": Fraction(4, 3), **BT709}, (32, 48), "h264", "yuv420p"),
        ("a.mp4", {"color_range": FULL, "colorspace": 6}, (32, 48), "h264", "yuvj420p"),
        ("a.MOV", {"codec": "libx265", "pixel_format": "yuv420p10le", **BT709}, (64, 64), "hevc", "yuv420p10le"),
        ("a.mov", {"codec": "prores_ks", "pixel_format": "yuv422p10le", **BT709}, (32, 48), "prores", "yuv422p10le"),
        ("a.mkv", {"pixel_format": "yuv422p10le", "color_range": FULL}, (32, 48), "h264", "yuv422p10le"),
        ("a.mkv", {"codec": "ffv1", "pixel_format": "yuv444p16le"}, (32, 48), "ffv1", "yuv444p16le"),
        ("a.webm", {"codec": "libvpx-vp9", "sample_aspect_ratio": Fraction(2)}, (31, 47), "vp9", "yuv420p"),
        ("a.avi", {"codec": "mpeg4", "options": {"bf": "2", "qmax": "2"}}, (31, 47), "h264", "yuv444p"),
        ("a.webm", {"codec": "libsvtav1", "pixel_format": "yuv420p10le"}, (64, 64), "av1", "yuv420p10le"),
        ("a.mts", {}, (32, 48), "h264", "yuv420p"),
    ],
)
def test_result_keeps_container_size_depth_and_colour(
    tmp_path, enhanced, capsys, name, fields, size, expected_codec, expected_format
):
    source = write_clip(tmp_path / name, make_frames(4, *size), **fields)
    result = enhanced(source)
    assert describe_video(result) == describe_video(source)
    assert decode_frames(result)[0].format.name == expected_format
    with av.open(result) as container:
        context = container.streams.video[0].codec_context
        assert context.codec.canonical_name == expected_codec
        assert expected_codec != "hevc" or context.codec_tag == "hvc1"
    error = read_pixels(result) - 3 * read_pixels(source)
    assert np.abs(error).mean() < 2.5
    assert abs(error.mean()) < 1
    assert "omits" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "ticks", "audio_codecs"),
    [
        ("variable.mp4", [0, 100, 200, 650, 700, 1500], ["aac", "ac3"]),
        ("delayed.mov", [9600, 9700, 9800, 9900], ["pcm_s16le"]),
        ("trimmed.mp4", [-200, -100, 0, 100, 200, 300], ["aac"]),
        ("variable.mkv", [300, 399, 900, 930], ["libopus", "flac"]),
        ("broadcast.ts", [0, 100, 200, 300], ["mp2", "ac3"]),
    ],
)
def test_timestamps_and_audio_packets_are_unchanged(tmp_path, enhanced, capsys, name, ticks, audio_codecs):
    source = write_clip(tmp_path / name, make_frames(len(ticks)), ticks=ticks, audio_codecs=audio_codecs)
    result = enhanced(source)
    assert [frame.time for frame in decode_frames(result)] == pytest.approx([f.time for f in decode_frames(source)])
    assert read_packets(result, "audio") == read_packets(source, "audio")
    assert len(read_packets(result, "audio")) == len(audio_codecs)
    assert not capsys.readouterr().err


def test_avi_keeps_the_timing_of_reordered_frames_and_compressed_audio(tmp_path, enhanced, capsys):
    audio_codecs = ["aac", "ac3", "libmp3lame", "flac", "pcm_s16le"]
    source = write_clip(tmp_path / "a.avi", make_frames(8), audio_codecs=audio_codecs)
    result = enhanced(source)
    assert [frame.dts for frame in decode_frames(result)] == list(range(8))
    assert read_packets(result, "audio") == read_packets(source, "audio")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("audio_codec", ["pcm_alaw", "pcm_mulaw"])
def test_mp4_keeps_g711_audio_and_its_brand(tmp_path, enhanced, audio_codec):
    source = write_clip(
        tmp_path / "a.mp4", audio_codecs=[audio_codec], muxer="mov", container_options={"brand": "mp42"}
    )
    result = enhanced(source)
    assert read_packets(result, "audio") == read_packets(source, "audio")
    assert result.read_bytes()[4:12] == b"ftypmp42"


def test_variable_frame_rate_does_not_lower_hevc_quality(tmp_path, enhanced):
    """For 30, 24 and 20 frames a second, FFmpeg guesses 120, and x265 raises its quantizer with the frame rate."""
    frames, ticks = make_noisy_frames([1] * 24), np.cumsum([0] + [100] * 8 + [125] * 8 + [150] * 7).tolist()
    constant = enhanced(write_clip(tmp_path / "constant.mp4", frames, codec="libx265"))
    variable = enhanced(write_clip(tmp_path / "variable.mp4", frames, codec="libx265", ticks=ticks))
    with av.open(tmp_path / "variable.mp4") as container:
        assert container.streams.video[0].guessed_rate == 120
    assert variable.stat().st_size > 0.85 * constant.stat().st_size


def test_clip_cut_at_an_open_gop_is_not_damaged(tmp_path, enhanced, capsys):
    options = {"x264-params": "keyint=10:open-gop=1:b-adapt=0:bframes=5:scenecut=0"}
    source = write_clip(tmp_path / "a.mkv", make_frames(24), options=options)
    with av.open(source) as whole, av.open(tmp_path / "cut.mkv", "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[3:-1]:
            packet.stream = stream
            cut.mux(packet)
    assert len(decode_frames(enhanced(tmp_path / "cut.mkv"))) == 14
    assert "the timing of video track 0" in capsys.readouterr().err


@pytest.mark.parametrize(("degrees", "is_mirrored"), [(90, False), (180, False), (270, False), (90, True)])
def test_network_gets_upright_frames_and_result_keeps_the_matrix(tmp_path, enhanced, degrees, is_mirrored):
    def set_rotation(container):
        container.streams.video[0].set_display_rotation(degrees, hflip=is_mirrored)

    source = write_clip(tmp_path / "a.mov", make_frames(1), configure=set_rotation)
    expected = np.rot90(read_pixels(source)[0], degrees // 90)[:, :: -1 if is_mirrored else 1]
    np.testing.assert_allclose(read_middle_frame(source).pixels / 256, expected, atol=1.5)
    np.testing.assert_allclose(read_middle_frame(enhanced(source)).pixels / 256, 3 * expected, atol=10)


@given(
    st.tuples(*[st.integers(0, 65000)] * 3),
    st.sampled_from([1, 2, 6, 9]),
    st.sampled_from([LIMITED, FULL]),
    st.sampled_from(["yuv420p", "yuv422p10le", "yuv444p12le"]),
    st.tuples(st.integers(2, 20), st.integers(2, 20)),
)
def test_colour_conversion_round_trips(colour, matrix, color_range, pixel_format, size):
    frame_format = FrameFormat.from_frame(av.VideoFrame(*size))
    frame_format = dataclasses.replace(frame_format, matrix=matrix, color_range=color_range)
    pixels = np.full((*size[::-1], 3), colour, np.uint16)
    frame = frame_format.to_frame(pixels, pixel_format)
    np.testing.assert_allclose(frame_format.to_array(frame) / 257, pixels / 257, atol=2.5)


def test_full_range_grey_has_neutral_chroma():
    frame_format = dataclasses.replace(FrameFormat.from_frame(av.VideoFrame(16, 16)), color_range=FULL)
    planes = frame_format.to_frame(np.full((16, 16, 3), 100 * 256, np.uint16), "yuv444p").to_ndarray()
    assert [np.unique(plane).tolist() for plane in planes] == [[100], [128], [128]]


@pytest.mark.parametrize(("size", "expected_matrix"), [((720, 576), 6), ((1280, 720), 1)])
def test_untagged_matrix_follows_the_frame_size(size, expected_matrix):
    frame = av.VideoFrame.from_ndarray(np.full((3, *size[::-1]), [[[100]], [[90]], [[170]]], np.uint8), "yuv444p")
    untagged = FrameFormat.from_frame(frame).to_array(frame)
    frame.colorspace = expected_matrix
    np.testing.assert_array_equal(untagged, FrameFormat.from_frame(frame).to_array(frame))


def test_interlaced_frames_become_progressive_with_their_timestamps(tmp_path, enhanced, capsys):
    source = write_clip(tmp_path / "a.mp4", options=INTERLACED)
    frames = decode_frames(enhanced(source))
    assert [(frame.time, frame.interlaced_frame) for frame in frames] == [(index / 30, False) for index in range(4)]
    assert "interlacing" in capsys.readouterr().err


def test_interlaced_frames_after_a_progressive_start_are_deinterlaced(tmp_path, enhanced, capsys):
    frames = np.full((12, 64, 96, 3), 12, np.uint8)
    for field in range(12):  # a vertical bar moves by 6 pixels per field
        frames[6 + field // 2, field % 2 :: 2, 6 * field : 6 * field + 12] = 60
    first = write_clip(tmp_path / "first.ts", frames[:6], ticks=range(3000, 3600, 100))
    options = {"flags": "+ildct", "field_order": "tt"}
    second = write_clip(tmp_path / "second.ts", frames[6:], ticks=range(3600, 4200, 100), options=options)
    source = join_clips(tmp_path / "a.ts", first, second)
    combing = [np.abs(np.diff(read_pixels(path)[9], axis=0)).mean() for path in (source, enhanced(source))]
    assert combing[1] / 3 < combing[0] / 2
    assert "interlacing" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "options"), [((32, 32), {}), ((32, 32), INTERLACED), ((96, 128), INTERLACED)])
def test_frames_of_another_size_are_scaled_with_a_notice(tmp_path, enhanced, capsys, size, options):
    first = write_clip(tmp_path / "first.ts", make_frames(6, 64, 64), ticks=range(3000, 3600, 100), options=options)
    second = write_clip(tmp_path / "second.ts", make_frames(6, *size), ticks=range(3600, 4200, 100), options=options)
    assert read_pixels(enhanced(join_clips(tmp_path / "a.ts", first, second))).shape == (12, 64, 64, 3)
    assert f"the change to {size[1]}x{size[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "fields", "expected_notice"),
    [
        ("a.webm", {"codec": "libvpx-vp9", "pixel_format": "yuva420p"}, "the alpha channel"),
        ("a.mov", {"codec": "prores_ks", "pixel_format": "yuva444p10le"}, "the alpha channel"),
        ("a.mov", {"codec": "png", "pixel_format": "rgb48be"}, "the depth of 16 bits (it has 10)"),
        ("a.mkv", {"options": {"x264-params": "frame-packing=3"}}, "the stereo tag"),
    ],
)
def test_lost_feature_is_named(tmp_path, enhanced, capsys, name, fields, expected_notice):
    result = enhanced(write_clip(tmp_path / name, **fields))
    assert expected_notice in capsys.readouterr().err
    assert b"ALPHA_MODE" not in result.read_bytes()


def build_box(box_type, content):
    return struct.pack(">I", 8 + len(content)) + box_type + content


def test_cover_art_is_kept_beside_a_phone_tag_whose_loss_is_named(tmp_path, enhanced, capsys):
    def add_cover(container):
        stream = container.add_stream("png", width=48, height=32, pix_fmt="rgb24")
        stream.disposition = Disposition.attached_pic
        container.start_encoding()
        return stream.encode(av.VideoFrame.from_ndarray(make_frames()[0])) + stream.encode()

    source = write_clip(tmp_path / "a.mp4", configure=add_cover)
    keys = build_box(b"keys", struct.pack(">II", 0, 1) + build_box(b"mdta", b"com.android.version"))
    values = build_box(b"ilst", build_box(struct.pack(">I", 1), build_box(b"data", struct.pack(">II", 1, 0) + b"13")))
    tag_box = build_box(b"meta", build_box(b"hdlr", bytes(8) + b"mdta" + bytes(13)) + keys + values)
    head, _, index = source.read_bytes().rpartition(b"moov")
    source.write_bytes(head[:-4] + build_box(b"moov", index + tag_box))
    with av.open(enhanced(source)) as container:
        assert len(container.streams.video) == 2
    assert capsys.readouterr().err.endswith("omits tag com.android.version\n")


def add_matroska_extras(container):
    container.metadata.update(title="night", location="+48.8+002.3/")
    container.streams.audio[0].metadata.update(language="deu", title="commentary")
    container.set_chapters([{"id": 1, "start": 0, "end": 90, "time_base": Fraction(1, 1000)}])
    subtitle = av.Packet(b"GPS (12.3456, 65.4321)")
    subtitle.stream, subtitle.time_base = container.add_mux_stream("subrip"), Fraction(1, 1000)
    subtitle.pts = subtitle.dts = subtitle.duration = 40
    container.add_attachment("font.ttf", "font/ttf", b"glyphs")
    cover = av.CodecContext.create("png", "w")
    cover.width, cover.height, cover.pix_fmt = 48, 32, "rgb24"
    container.add_attachment(
        "cover.png", "image/png", bytes(cover.encode(av.VideoFrame.from_ndarray(make_frames()[0]))[0])
    )
    return [subtitle]


def test_subtitles_attachments_chapters_and_tags_are_kept(tmp_path, enhanced, capsys):
    result = enhanced(write_clip(tmp_path / "a.mkv", audio_codecs=["flac"], configure=add_matroska_extras))
    assert read_packets(result, "subtitle") == [[(0.04, b"GPS (12.3456, 65.4321)")]]
    assert all(text in result.read_bytes() for text in (b"+48.8", b"night", b"commentary"))
    with av.open(result) as container:
        assert container.streams.audio[0].language == "deu"
        assert container.streams.attachments[0].data == b"glyphs"
        assert container.streams.video[1].disposition & Disposition.attached_pic
        assert len(container.chapters()) == 1
    assert not capsys.readouterr().err


def test_strip_metadata_keeps_only_the_picture_the_audio_and_its_language(tmp_path, enhanced, capsys):
    source = write_clip(tmp_path / "a.mkv", audio_codecs=["flac"], configure=add_matroska_extras)
    result = enhanced(source, "--strip-metadata")
    assert not any(text in result.read_bytes() for text in (b"+48.8", b"65.4321", b"night", b"commentary", b"glyphs"))
    with av.open(result) as container:
        assert [(stream.type, stream.language) for stream in container.streams] == [("video", None), ("audio", "deu")]
        assert not container.chapters()
    assert "subtitle track 2" in capsys.readouterr().err


def test_phone_tags_and_timecode_are_kept_unless_stripped(tmp_path, enhanced, capsys):
    tags = {"com.apple.quicktime.location.ISO6709": "+48.8+002.3/", "creation_time": "2024-05-01T10:00:00.000000Z"}

    def add_tags(container):
        container.metadata.update(tags)
        container.streams.video[0].metadata["timecode"] = "01:00:00:00"

    source = write_clip(tmp_path / "a.mov", configure=add_tags, container_options={"movflags": "use_metadata_tags"})
    with av.open(enhanced(source)) as container:
        assert all(container.metadata[key].startswith(value) for key, value in tags.items())
        assert [stream.metadata["timecode"] for stream in container.streams.data] == ["01:00:00:00"]
    assert not capsys.readouterr().err
    assert b"+48.8" not in enhanced(source, "--strip-metadata", "--overwrite").read_bytes()
