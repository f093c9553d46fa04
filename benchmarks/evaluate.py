"""Time and peak memory of `adllie evaluate`, against BasicSR's PSNR and SSIM: python benchmarks/evaluate.py [COUNT]

The set is COUNT (1,800) pairs of 1120 x 640 PNG files, as in LOL-Blur's test split, made of links to a few photos.
Our times are of the whole command. BasicSR's are of a sample, in a process that has already started.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import skimage.data

PHOTOS = ("astronaut", "coffee", "chelsea")
SAMPLE_COUNT = 15


def write_dataset(root: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    for side, noise_sigma in (("results", 3), ("references", 1)):
        (root / side).mkdir(parents=True)
        for name in PHOTOS:
            photo = cv2.resize(getattr(skimage.data, name)(), (1120, 640), interpolation=cv2.INTER_CUBIC)
            noisy = random.sample_normal(photo, noise_sigma).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(root / f"{name}_{side}.png"), noisy)
        for index in range(count):
            (root / side / f"{index}.png").symlink_to(root / f"{PHOTOS[index % len(PHOTOS)]}_{side}.png")
    return root


def time_adllie(root: Path, metrics: str) -> tuple[np.ndarray, float]:
    """Return the wall-clock and CPU seconds, and the peak megabytes."""
    command = [sys.executable, "-m", "adllie", "evaluate", root / "results", root / "references", "--metrics", metrics]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return np.array([time.perf_counter() - start, usage.ru_utime + usage.ru_stime]), usage.ru_maxrss / 1024


def time_basicsr(root: Path) -> np.ndarray:
    """Return the wall-clock and CPU seconds for reading and scoring one pair."""
    from basicsr.metrics import calculate_psnr, calculate_ssim  # last, or a child's peak memory would count it

    start = np.array([time.perf_counter(), time.process_time()])
    for index in range(SAMPLE_COUNT):
        pair = [cv2.imread(str(root / side / f"{index}.png")) for side in ("results", "references")]
        calculate_psnr(*pair, 0), calculate_ssim(*pair, 0)
    return ([time.perf_counter(), time.process_time()] - start) / SAMPLE_COUNT


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1800
    with tempfile.TemporaryDirectory() as directory:
        sets = {
            size: write_dataset(Path(directory, str(size)), size) for size in (max(count // 10, SAMPLE_COUNT), count)
        }
        runs = [*((size, "psnr,ssim_rgb") for size in sets), (count, "psnr,ssim")]
        measured = [(size, metrics, *time_adllie(sets[size], metrics)) for size, metrics in runs]
        pair_seconds = time_basicsr(sets[count])
    print(f"BasicSR's PSNR and RGB SSIM, a pair: clock {pair_seconds[0]:.3f} s, processor {pair_seconds[1]:.3f} s")
    for size, metrics, seconds, megabytes in measured:
        clock, processor = (
            f"{own:.1f} s ({size * baseline / own:.1f}x)" for own, baseline in zip(seconds, pair_seconds, strict=True)
        )
        print(f"{size} pairs, {metrics}: clock {clock}, processor {processor}, at most {megabytes:.0f} MB")
