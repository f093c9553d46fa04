"""Measures `adllie enhance` for docs/speed.md, and makes the README's picture.

python benchmarks/photos.py one PHOTO           start-up, network and the rest, for one photo
python benchmarks/photos.py folder FOLDER       the fraction of the time that the network is busy
python benchmarks/photos.py large PHOTO 6 24    time and peak memory, on the photo enlarged to each megapixel count
python benchmarks/photos.py tiles FOLDER        tiled against untiled
python benchmarks/photos.py picture GB82        docs/before_after.jpg, from the directory of the GB82 image set
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[1] / "docs" / "before_after.jpg"
EXAMPLE_MAX_SIZE = (1400, 1400)
# The README's caption describes these settings.
EXAMPLE_LIT_NAMES, EXAMPLE_DARK_NAMES = ("dog", "flowers", "nyc"), ("prudential",)
EXAMPLE_STOPS, EXAMPLE_SHOT, EXAMPLE_READ = 5, 3e-5, 1e-4

# Runs the command in a new process, and prints its times last.
PROBE = """
import sys, time
start = time.perf_counter()
from adllie.cli import _enable_huge_pages, _import_torch
_enable_huge_pages()  # as the command does, before it imports torch
_import_torch()
imported, calls = time.perf_counter(), []
from adllie.cli import main
from adllie_arch.backbone import Backbone
def time_forward(self, *arguments, run=Backbone.forward, **options):
    call_start, result = time.perf_counter(), run(self, *arguments, **options)
    calls.append((call_start, time.perf_counter()))
    return result
Backbone.forward = time_forward
main(sys.argv[1:])
print(imported - start, sum(b - a for a, b in calls), time.perf_counter() - imported)
"""


def time_command(source, options):
    """Return the seconds of `import torch`, of the network and of all after that import, and the peak in GB."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-c", PROBE, "enhance", source, "-o", output, *options]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        seconds = [float(word) for word in process.stdout.read().split()[-3:]]
        return *seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9


def measure_one_photo(arguments, options):
    def time_help():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "adllie", "--help"], check=True, capture_output=True)
        return time.perf_counter() - start

    runs = [time_command(arguments.source, options) for _ in range(3)]
    import_seconds, network, total, peak = map(statistics.median, zip(*runs, strict=True))
    print(f"--help {statistics.median(time_help() for _ in range(5)):.2f} s")
    print(
        f"import torch {import_seconds:.2f} s, network {network:.2f} s, the rest {total - network:.2f} s, {peak:.2f} GB"
    )


def measure_directory(arguments, options):
    _, network, total, _ = time_command(arguments.source, options)
    print(f"{total:.1f} s after import torch, {network / total:.0%} of it in the network")


def enlarge_photo(source, megapixels, target):
    """Enlarging smooths the noise away, so new noise is added."""
    import cv2
    import numpy as np

    photo = cv2.imread(str(source))
    scale = math.sqrt(megapixels * 1e6 / photo[..., 0].size)
    enlarged = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    random = np.random.default_rng(0)
    for row in enlarged:
        row[:] = (row + 1.5 * random.standard_normal(row.shape, np.float32)).round().clip(0, 255)
    cv2.imwrite(str(target), enlarged)


def measure_large_photos(arguments, options):
    for megapixels in arguments.megapixels:
        with tempfile.TemporaryDirectory() as directory:
            enlarge_photo(arguments.source, megapixels, path := Path(directory) / "large.jpg")
            import_seconds, network, total, peak = time_command(path, options)
        print(
            f"{megapixels:g} megapixels: {import_seconds + total:.1f} s ({network:.1f} in the network), {peak:.2f} GB"
        )


def measure_tiling_error(arguments, options):
    import numpy as np

    from adllie.photos.network_loading import open_network
    from adllie.photos.output_plan import find_photos
    from adllie_model.image_io.color import to_srgb
    from adllie_model.image_io.images import to_array
    from adllie_model.image_io.photo import read_photo
    from adllie_model.inference.engine import Engine

    engine, scores = Engine(open_network(arguments.weights)), []
    for photo in find_photos([arguments.source])[0]:
        image = to_srgb(read_photo(photo.path))
        untiled = to_array(engine.run_image(image), 65535) / 65535
        difference = engine.run_tiled(image, arguments.tile**2) / 65535 - untiled
        scores.append(-10 * np.log10(np.square(difference).mean()))
    print(f"{len(scores)} photos: worst {min(scores):.1f} dB, median {statistics.median(scores):.1f} dB")


def darken_photo(pixels, seed):
    """Return 8-bit `pixels` underexposed by `EXAMPLE_STOPS`, with sensor noise."""
    from adllie import PDS, apply_attack
    from adllie_model.image_io.images import to_array, to_tensor
    from adllie_model.srgb import decode_srgb, encode_srgb

    dark = encode_srgb(decode_srgb(to_tensor(pixels)) / 2**EXAMPLE_STOPS)
    return to_array(apply_attack(dark, PDS().attack(dark, EXAMPLE_SHOT, EXAMPLE_READ, seed), noise_only=True))


def write_example_image(arguments, options):
    """Put the inputs above the results of `adllie enhance`."""
    import numpy as np
    from PIL import Image

    from adllie.cli import main

    names = [f"{name}-lossless.png" for name in (*EXAMPLE_LIT_NAMES, *EXAMPLE_DARK_NAMES)]
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
        for index, name in enumerate(names):
            pixels = np.array(Image.open(arguments.source / name).convert("RGB"))
            is_dark = index >= len(EXAMPLE_LIT_NAMES)
            Image.fromarray(pixels if is_dark else darken_photo(pixels, index)).save(Path(inputs, name))
        main(["enhance", inputs, "-o", outputs, *options])
        rows = [np.hstack([Image.open(Path(directory, name)) for name in names]) for directory in (inputs, outputs)]
    comparison = Image.fromarray(np.vstack(rows))
    comparison.thumbnail(EXAMPLE_MAX_SIZE, Image.Resampling.LANCZOS)
    comparison.save(EXAMPLE_PATH, quality=85, optimize=True)


if __name__ == "__main__":
    measures = {
        "one": measure_one_photo,
        "folder": measure_directory,
        "large": measure_large_photos,
        "tiles": measure_tiling_error,
        "picture": write_example_image,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("source", type=Path)
    parser.add_argument("megapixels", type=float, nargs="*")
    parser.add_argument("--weights")
    parser.add_argument("--tile", type=int, default=320, help="the side of a tile")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments, ["--weights", arguments.weights] if arguments.weights else [])
