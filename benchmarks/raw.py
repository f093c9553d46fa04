"""Raw denoising: `adllie.restore` against LibRaw's own filters, on synthetic sensor noise. Run it from the root.

    python -m benchmarks.raw PHOTOS [--weights W] [--quick] [--libraw]

Each clean photo becomes a Bayer DNG with Poisson-Gaussian noise and hot pixels. Each method is scored by PSNR against
its own development of the noise-free DNG, in sRGB at the photo's brightness, so tone mapping has no part in the score.
LibRaw gets the settings with the best mean score at each noise level. `--libraw` needs rawpy 0.27: the wavelet
filter of 0.28.0 hangs or aborts.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
import rawpy
from PIL import Image

from adllie.photos.network_loading import open_network
from adllie.pipeline import restore_photos
from adllie_model.image_io.photo import read_photo
from adllie_model.image_io.pixels import crop_center, to_unit_range
from adllie_model.inference.engine import Engine
from adllie_model.srgb import apply_soft_gain, decode_srgb, encode_srgb
from tests.image_io.dng import expose_sensor, write_dng

BLACK_LEVEL, WHITE_LEVEL = 512, 16383
FULL_SCALE_ELECTRONS, READ_NOISE_ELECTRONS = 4000, 3  # a current APS-C sensor at about ISO 800
EXPOSURES = (1 / 4, 1 / 16, 1 / 64)  # the photo's white, as a fraction of the sensor's
HOT_PIXEL_FRACTION, HOT_PIXEL_RANGE = 5e-5, (0.03, 1)
DEVELOPMENT_GAIN = 2
METHODS = ("developed", "restored", "LibRaw")
QUICK_PHOTO_COUNT, QUICK_SIDE = 4, 256
LIBRAW_SETTINGS = [
    {"noise_thr": threshold, "fbdd_noise_reduction": rawpy.FBDDNoiseReductionMode(mode), "median_filter_passes": 3}
    for threshold, mode in itertools.product((200, 400, 800), (0, 2))
]


def add_sensor_noise(values, generator):
    scale = (WHITE_LEVEL - BLACK_LEVEL) / FULL_SCALE_ELECTRONS
    electrons = generator.poisson((values - BLACK_LEVEL).clip(0) / scale)
    electrons = electrons + generator.normal(0, READ_NOISE_ELECTRONS, values.shape)
    is_hot = generator.random(values.shape) < HOT_PIXEL_FRACTION
    electrons[is_hot] += FULL_SCALE_ELECTRONS * np.exp(generator.uniform(*np.log(HOT_PIXEL_RANGE), is_hot.sum()))
    return electrons * scale + BLACK_LEVEL


def compute_psnr(linear, reference, exposure):
    error = encode_srgb(linear / exposure) - encode_srgb(reference / exposure)
    return -10 * math.log10(np.square(error).mean())


def to_sensor_exposure(srgb, input_gain=1):
    return apply_soft_gain(decode_srgb(to_unit_range(srgb)), 1 / (DEVELOPMENT_GAIN * input_gain))


def score_adllie(engine, noisy_path, clean_path, exposure):
    """Return the PSNR before and after the network."""
    (restoration,) = restore_photos(engine, [read_photo(noisy_path)])
    reference = to_sensor_exposure(read_photo(clean_path).pixels)
    results = to_sensor_exposure(restoration.srgb), to_sensor_exposure(restoration.restored, restoration.input_gain)
    return [compute_psnr(result, reference, exposure) for result in results]


def develop_with_libraw(path, **settings):
    with rawpy.imread(str(path)) as raw:
        options = {"use_camera_wb": True, "no_auto_bright": True, "adjust_maximum_thr": 0, "gamma": (1, 1)}
        return to_unit_range(raw.postprocess(output_bps=16, **options, **settings))


def score_libraw(noisy_path, clean_path, exposure):
    """Return the PSNR for each of LIBRAW_SETTINGS."""
    reference = develop_with_libraw(clean_path)
    return [compute_psnr(develop_with_libraw(noisy_path, **entry), reference, exposure) for entry in LIBRAW_SETTINGS]


def measure_exposure_level(engine, scenes, exposure, directory, include_libraw):
    """Print and return the mean PSNR of the development, the network, and LibRaw's best settings."""
    scores, libraw_scores = [], []
    for seed, scene in enumerate(scenes):
        values = expose_sensor(scene * exposure)
        clean_path = write_dng(directory / "clean.dng", values)
        noisy_path = write_dng(directory / "noisy.dng", add_sensor_noise(values, np.random.default_rng(seed)))
        scores.append(score_adllie(engine, noisy_path, clean_path, exposure))
        libraw_scores.append(score_libraw(noisy_path, clean_path, exposure) if include_libraw else [math.nan])
    libraw_means = np.mean(libraw_scores, 0)
    row = [*np.mean(scores, 0), libraw_means.max()]
    settings = ", ".join(map(str, LIBRAW_SETTINGS[libraw_means.argmax()].values())) if include_libraw else ""
    print(f"{FULL_SCALE_ELECTRONS * exposure:4.0f} electrons at white: {format_scores(row)} {settings}".rstrip())
    return row


def format_scores(row):
    return ", ".join(
        f"{name} {score:.2f} dB" for name, score in zip(METHODS, row, strict=True) if not math.isnan(score)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a directory of clean PNG files")
    parser.add_argument("--weights", help="a checkpoint, or a packaged model's name")
    parser.add_argument("--quick", action="store_true", help=f"central crops of {QUICK_PHOTO_COUNT} photos")
    parser.add_argument("--libraw", action="store_true", help="also score LibRaw's filters")
    arguments = parser.parse_args()
    paths = sorted(arguments.photos.glob("*.png"))
    paths = paths[:: math.ceil(len(paths) / QUICK_PHOTO_COUNT)] if arguments.quick else paths
    scenes = [decode_srgb(np.asarray(Image.open(path).convert("RGB")) / 255) for path in paths]
    scenes = [crop_center(scene, QUICK_SIDE, QUICK_SIDE) for scene in scenes] if arguments.quick else scenes
    engine = Engine(open_network(arguments.weights))
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            measure_exposure_level(engine, scenes, exposure, Path(directory), arguments.libraw)
            for exposure in EXPOSURES
        ]
    print(f"mean of {len(scenes)} photos: {format_scores(np.mean(rows, 0))}")
