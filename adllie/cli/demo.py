"""`adllie demo`: a short training and test run on photos that ship with scikit-image."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from adllie import console
from adllie.cli.argument_types import parse_non_negative_int, parse_path
from adllie_arch.errors import UserError

# All are public domain or CC0; scikit-image's documentation credits their authors.
_PHOTO_NAMES = {
    "train": ("astronaut", "coffee", "immunohistochemistry", "retina", "camera", "brick"),
    "test": ("chelsea", "rocket"),
}
_OPTION_FILE = Path(__file__).with_name("demo.yml")
_MARKER_FILE = ".adllie-demo"
_IMAGE_HEIGHT, _EXPOSURE, _SHOT_GAIN, _READ_STD = 256, 0.2, 3e-5, 1e-4


def _write_pairs(directory: Path, names: tuple[str, ...]) -> None:
    import numpy as np
    import skimage.data
    import skimage.transform

    from adllie_model.data.convert import write_databases
    from adllie_model.data.pairing import find_pairs
    from adllie_model.image_io.images import to_array, to_tensor, write_image
    from adllie_model.pds import PDS, apply_attack

    for seed, name in enumerate(names):
        photo = np.atleast_3d(getattr(skimage.data, name)())
        photo = skimage.transform.resize(photo, (_IMAGE_HEIGHT, _IMAGE_HEIGHT * photo.shape[1] // photo.shape[0], 3))
        high = (photo * 255).round().astype(np.uint8)
        dark = _EXPOSURE * to_tensor(high)[None]
        low = apply_attack(dark, PDS().attack(dark, _SHOT_GAIN, _READ_STD, seed), noise_only=True)
        write_image(directory / "high" / f"{name}.png", high)
        write_image(directory / "low" / f"{name}.png", to_array(low[0]))
    write_databases(find_pairs(directory / "low", directory / "high"), directory, overwrite=True)


def _run_basicsr(runner: str, directory: Path, overrides: list[str], iterations: int = 0) -> None:
    """Run in `directory`, with a progress bar instead of the log, which BasicSR also writes to a file."""
    from tqdm import tqdm

    command = [sys.executable, "-m", "adllie", runner, "-opt", str(_OPTION_FILE), "--force_yml", *overrides]
    lines = []
    with (
        subprocess.Popen(
            command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process,
        tqdm(total=iterations, desc="Training", disable=not iterations) as progress_bar,
    ):
        for line in process.stdout or ():
            lines.append(line.strip())
            if match := re.search(r"iter: *([\d,]+), lr.* l_pix: (\S+)", line):
                progress_bar.set_postfix(L1=float(match[2]), refresh=False)
                progress_bar.update(int(match[1].replace(",", "")) - progress_bar.n)
    if process.returncode:
        raise UserError(f"BasicSR's {runner}.py failed: {''.join(lines[-1:]).removeprefix('adllie: ')}")


def _report_results(directory: Path) -> None:
    import numpy as np
    import skimage.metrics

    from adllie_model.image_io.images import decode_image, write_image

    rows = []
    console.print_result(f"{'PSNR on unseen photos':24}{'before':>8}{'after':>8}")
    for name in _PHOTO_NAMES["test"]:
        subdirectories = ("data/test/low", "results/demo/visualization/unseen", "data/test/high")
        low, result, high = (
            decode_image((directory / subdirectory / f"{name}.png").read_bytes(), name)
            for subdirectory in subdirectories
        )
        input_psnr, output_psnr = (skimage.metrics.peak_signal_noise_ratio(high, image) for image in (low, result))
        console.print_result(f"{name:24}{input_psnr:8.2f}{output_psnr:8.2f}")
        rows.append(np.hstack([low, result, high]))
    width = max(row.shape[1] for row in rows)
    comparison = np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows])
    write_image(directory / "before_after.png", comparison)
    console.print_result(f"Input, result and original: {directory / 'before_after.png'}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=parse_path, default=Path("demo"), metavar="DIR", help="default: demo")
    parser.add_argument("--no-amd", action="store_true", help="omit the losses that need a VGG download")
    parser.add_argument(
        "--iterations", type=parse_non_negative_int, default=300, metavar="N", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> None:
    from adllie_model.host.dependency import require_basicsr
    from adllie_model.losses.vgg import download_weights

    require_basicsr()
    if arguments.output.is_dir() and any(arguments.output.iterdir()) and not (arguments.output / _MARKER_FILE).exists():
        raise UserError(f"{arguments.output} holds other files: pass a new directory to -o")
    overrides = [
        f"train:total_iter={arguments.iterations}",
        f"logger:print_freq={max(min(arguments.iterations // 10, 25), 1)}",
    ]
    if arguments.no_amd:
        overrides += ["train:metric_opt=none", "train:perceptual_opt=none"]
    else:
        try:
            download_weights("vgg16")  # 530 MB, once
        except UserError:
            remedy = "go online, or run without AMD: `adllie demo --no-amd` or `make demo ARGS=--no-amd`"
            raise UserError(f"VGG-16 cannot be downloaded: {remedy}") from None
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / _MARKER_FILE).touch()
    for split, names in _PHOTO_NAMES.items():
        _write_pairs(arguments.output / "data" / split, names)
    _run_basicsr("train", arguments.output, overrides, arguments.iterations)
    _run_basicsr("test", arguments.output, ["path:pretrain_network_g=experiments/demo/models/net_g_latest.pth"])
    _report_results(arguments.output)
