"""The figures of docs/video.md. Each clip is made from PHOTO, with fresh noise in every frame.

python benchmarks/video.py flicker PHOTO...       a still scene, against the same frames enhanced as photos
python benchmarks/video.py response PHOTO         the time to follow a fade, a small and a large step of light
python benchmarks/video.py speed PHOTO 30 300     time and peak memory, for each frame count

`--size WxH` sets the frame size. Other options go to `adllie enhance`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image

FRAME_RATE = 30
SHOT_GAIN, READ_DEVIATION = 0.3, 1.5  # in 8-bit levels
LUMA_WEIGHTS = np.array([0.2126, 0.7152, 0.0722])


def write_clip(path, photo_path, size, gains):
    """Write one frame for each of `gains`, which multiply the photo's levels."""
    scene = np.asarray(Image.open(photo_path).convert("RGB").resize(size), np.float32)
    random = np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"crf": "14", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for gain in gains:
            deviation = np.sqrt(SHOT_GAIN * gain * scene + READ_DEVIATION**2)
            pixels = gain * scene + deviation * random.standard_normal(scene.shape, np.float32)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.round().clip(0, 255).astype(np.uint8))))
        container.mux(stream.encode())


def read_frames(path):
    with av.open(path) as container:
        yield from (frame.to_ndarray(format="gbrp16le") / 257 for frame in container.decode(video=0))


def measure_levels(frames):
    """Return each frame's mean luma, in 8-bit levels."""
    return np.array([frame.mean((0, 1)) @ LUMA_WEIGHTS for frame in frames])


def run_enhance(source, options):
    """Return the output directory, and the process's resource usage."""
    output = source.with_name(f"{source.name}.out")
    command = [sys.executable, "-m", "adllie", "enhance", source, "-o", output, "--overwrite", *options]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("adllie enhance failed")
    return output, usage


def measure_flicker(arguments, options, directory):
    clips, photos = directory / "clips", directory / "photos"
    clips.mkdir(), photos.mkdir()
    for index, photo_path in enumerate(arguments.inputs):
        write_clip(clips / f"{index}.mp4", photo_path, arguments.size, [1] * 2 * FRAME_RATE)
        for number, frame in enumerate(read_frames(clips / f"{index}.mp4")):
            Image.fromarray(frame.round().astype(np.uint8)).save(photos / f"{index}_{number:03}.png")
    (clip_results, _), (photo_results, _) = run_enhance(clips, options), run_enhance(photos, options)
    print("photo: deviation and largest step as a video; the same as photos")
    for index, photo_path in enumerate(arguments.inputs):
        as_photos = (np.asarray(Image.open(path)) for path in sorted(photo_results.glob(f"{index}_*.png")))
        series = measure_levels(read_frames(clip_results / f"{index}.mp4")), measure_levels(as_photos)
        print(photo_path, *(f"{levels.std():.2f} {np.abs(np.diff(levels)).max():.2f};" for levels in series))


def measure_response(arguments, options, directory):
    changes = {"fade to x2 in 0.5 s": np.geomspace(1, 2, 16)[1:], "step to x1.2": [1.2], "step to x3": [3]}
    for name, gains in changes.items():
        clip, gains = directory / "clip.mp4", [1] * 10 + list(gains)
        write_clip(clip, arguments.inputs[0], arguments.size, gains + gains[-1:] * 2 * FRAME_RATE)
        levels = measure_levels(read_frames(run_enhance(clip, options)[0] / clip.name))
        errors = np.abs(levels[len(gains) - 1 :] - levels[-10:].mean())
        seconds = (np.flatnonzero(errors > 1).max(initial=-1) + 1) / FRAME_RATE
        print(f"{name}: {errors[0]:.1f} levels off, within 1 after {seconds:.2f} s, {errors[FRAME_RATE]:.2f} at 1 s")


def measure_speed(arguments, options, directory):
    for frame_count in map(int, arguments.inputs[1:]):
        write_clip(directory / "clip.mp4", arguments.inputs[0], arguments.size, [1] * frame_count)
        start_time = time.perf_counter()
        _, usage = run_enhance(directory / "clip.mp4", options)
        times = f"{time.perf_counter() - start_time:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU time"
        print(f"{frame_count} frames: {times}, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")


def main():
    measures = {"flicker": measure_flicker, "response": measure_response, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), default=(240, 160))
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        measures[arguments.measure](arguments, options, Path(directory))


if __name__ == "__main__":
    main()
