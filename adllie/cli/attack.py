"""`adllie attack`"""

from __future__ import annotations

import argparse
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from adllie.cli.argument_types import parse_jpeg_quality, parse_non_negative_float, parse_non_negative_int, parse_path
from adllie.cli.shared_arguments import add_iso_argument, build_calibrated_pds, describe_camera
from adllie_arch.errors import UserError

if TYPE_CHECKING:
    from adllie.photos.output_plan import InputPhoto, Job
    from adllie_model.pds import PDS


def _build_pds(camera: str | None, iso: list[int] | None) -> PDS:
    from adllie_model.options import build_from_options
    from adllie_model.pds import PDS
    from adllie_model.pds.cameras import is_profile_path

    if camera and is_profile_path(camera):
        return build_calibrated_pds(Path(camera), iso)
    if not camera or iso:
        return build_calibrated_pds(None, iso)
    matrix_or_name = camera.replace(",", " ").split() if "," in camera else camera
    return build_from_options(PDS, {"cameras": [matrix_or_name]}, "--camera")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=parse_path, nargs="+", metavar="INPUT", help="photos, or directories of photos")
    add("-o", "--output", type=parse_path, required=True, metavar="PATH", help="a directory, or a file for one photo")
    for flag, metavar, description in (
        ("--shot", "K", "shot gain, such as 3e-3"),
        ("--read", "S", "read standard deviation, such as 1e-3"),
    ):
        add(flag, type=parse_non_negative_float, metavar=metavar, help=f"{description}; required without a profile")
    add(
        "--camera",
        help="a profile from `adllie calibrate`, a name, or nine comma-separated numbers (XYZ to camera); "
        "default: a random name",
    )
    add_iso_argument(parser, "each photo gets a random one")
    add("--jpeg", type=parse_jpeg_quality, dest="jpeg_quality", metavar="QUALITY", help="then compress, from 1 to 100")
    add("--seed", type=parse_non_negative_int, metavar="N", help="default: random")
    add("--noise-only", action="store_true", help="omit the demosaicing blur")
    add("--overwrite", action="store_true", help="replace existing outputs")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie.photos.attack import encode_attacked_photo
    from adllie.photos.job_report import report_jobs, report_unsupported_files
    from adllie.photos.manifest import compute_digest, compute_file_digest
    from adllie.photos.output_plan import check_output_paths, find_photos, plan_file_job, plan_jobs, write_output
    from adllie_model.image_io.photo import read_photo

    shot, read, noise_only, quality = arguments.shot, arguments.read, arguments.noise_only, arguments.jpeg_quality
    pds, output = _build_pds(arguments.camera, arguments.iso), arguments.output
    if not pds.profile and (shot is None or read is None):
        raise UserError("the noise is not set: pass both --shot and --read, or --camera with a profile's file")
    photos, unsupported_paths = find_photos(arguments.inputs, output)
    is_single_file = len(arguments.inputs) == 1 and not arguments.inputs[0].is_dir()

    def derive_seed(photo: InputPhoto) -> int | None:
        """Each photo of a set gets its own noise, which does not depend on the other photos."""
        if arguments.seed is None or is_single_file:
            return arguments.seed
        return int(compute_digest(arguments.seed, photo.relative_path.as_posix())[:15], 16)

    def get_settings(photo: InputPhoto) -> object:
        return "attack", shot, read, derive_seed(photo), noise_only, describe_camera(pds) or arguments.camera, quality

    def run_job(job: Job) -> None:
        assert job.target
        source, photo_seed = job.photo.path, derive_seed(job.photo)
        attack = pds.attack(torch.empty(1), shot, read, secrets.randbits(60) if photo_seed is None else photo_seed)
        input_digest = compute_file_digest(source)
        content = encode_attacked_photo(job.target.path, read_photo(source), attack, noise_only, quality)
        write_output(job.target, content, source, input_digest)

    if is_single_file and output.suffix[1:].isalpha() and not output.is_dir():  # `noisy_0.003` is a directory
        plan = plan_file_job(arguments.inputs[0], output, arguments.overwrite)
    else:
        check_output_paths(photos, output)
        plan = plan_jobs(photos, output, get_settings, arguments.overwrite)
    report_unsupported_files(unsupported_paths)
    with report_jobs(plan, output) as report:
        for job in plan.jobs:
            try:
                run_job(job)
            except UserError as error:
                if is_single_file:
                    raise
                report.record_job(job, error)
            else:
                report.record_job(job, None)
