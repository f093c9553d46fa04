from fractions import Fraction

import numpy as np
import pytest

from tests.photos.conftest import enhanced, make_dark_image, triple  # noqa: F401

av = pytest.importorskip("av")

TIME_BASE = Fraction(1, 3000)
FRAME_TICKS = 100  # 30 frames a second
SAMPLE_RATE = 48000


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_frames(count=4, height=32, width=48):
    """Each is one level brighter than the previous one, in a cycle of 8."""
    return [make_dark_image(height, width) + np.uint8(index % 8) for index in range(count)]


def make_noisy_frames(gains, seed=0):
    """Return a dark scene with fresh noise, multiplied by each of `gains`."""
    random = np.random.default_rng(seed)
    scene = np.kron(random.uniform(2, 30, (6, 8, 1)), np.ones((16, 16, 3)))
    return [(gain * scene + random.normal(0, 2, scene.shape)).round().clip(0, 255).astype(np.uint8) for gain in gains]


def write_clip(
    path,
    frames=None,
    *,
    codec="libx264",
    pixel_format="yuv420p",
    ticks=None,
    audio_codecs=(),
    options=None,
    muxer=None,
    container_options=None,
    configure=None,
    **context_fields,
):
    """Write RGB `frames` at `ticks` of TIME_BASE. `configure` gets the container and may return packets to add."""
    frames = make_frames() if frames is None else frames
    ticks = ticks or [FRAME_TICKS * index for index in range(len(frames))]
    default_options = {"libx264": {"crf": "8"}, "libx265": {"crf": "8", "x265-params": "log-level=none"}}
    with av.open(f"file:{path}", "w", muxer, container_options=container_options) as container:
        stream = container.add_stream(codec, 30, default_options.get(codec, {}) | (options or {}))
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixel_format
        context.time_base = Fraction(1, 30) if path.suffix == ".avi" else TIME_BASE
        for name, value in context_fields.items():
            setattr(context, name, value)
        audio_streams = [container.add_stream(name, SAMPLE_RATE, layout="mono") for name in audio_codecs]
        packets = (configure(container) if configure else None) or []
        container.start_encoding()
        for pixels, tick in zip(frames, ticks, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(
                format=pixel_format,
                dst_colorspace="ITU709" if context.colorspace == 1 else "ITU601",
                dst_color_range=context.color_range or 1,
            )
            frame.pts, frame.time_base = tick, TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode() + packets)
        for audio_stream in audio_streams:
            samples = np.sin(np.arange(len(frames) * SAMPLE_RATE // 30, dtype=np.float32) / 9)
            frame = av.AudioFrame.from_ndarray(samples[None] / 2, "fltp", "mono")
            frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
            frame.pts = int(max(ticks[0], 0) * TIME_BASE * SAMPLE_RATE)
            container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def join_clips(path, *part_paths):
    """Concatenate the packets of MPEG-TS clips, whose frames may differ in size and interlacing."""
    with av.open(part_paths[0]) as first, av.open(path, "w") as joined:
        stream = joined.add_stream_from_template(first.streams.video[0])
        for part_path in part_paths:
            with av.open(part_path) as part:
                for packet in filter(lambda packet: packet.size, part.demux()):
                    packet.stream = stream
                    joined.mux(packet)
    return path


def decode_frames(path):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=0))


def read_pixels(path):
    """Return (N, H, W, 3) in 8-bit levels, as stored."""
    return np.stack([frame.to_ndarray(format="gbrp16le") for frame in decode_frames(path)]) / 256


def read_packets(path, stream_type):
    """Return the (seconds, bytes) of each packet, for each stream of a type."""
    with av.open(f"file:{path}") as container:
        packets = {stream.index: [] for stream in container.streams if stream.type == stream_type}
        for packet in container.demux():
            if packet.size and packet.stream_index in packets:
                packets[packet.stream_index].append((float(packet.pts * packet.time_base), bytes(packet)))
    return list(packets.values())
