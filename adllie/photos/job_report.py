"""Reports the progress and the outcome of a plan's jobs."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from adllie import console
from adllie.photos.output_plan import Job, Plan
from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.image_io.photo import is_raw_path

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} {unit} [{elapsed}<{remaining}]"


def report_unsupported_files(paths: list[Path]) -> None:
    if raw_paths := [path for path in paths if is_raw_path(path)]:
        console.print_notice(f"skipped {format_truncated_list(raw_paths)}: raw files need `pip install rawpy`")
    if other_paths := [path for path in paths if not is_raw_path(path)]:
        console.print_notice(f"skipped {format_truncated_list(other_paths)}: convert them to TIFF, PNG or JPEG")


def exit_on_failures(failure_count: int, input_count: int, noun: str = "photos") -> None:
    if failure_count and input_count > 1:
        raise UserError(f"{failure_count} of {input_count} {noun} failed; each is named above")
    if failure_count:
        raise SystemExit(1)


class JobReport:
    def __init__(self, bar: tqdm, job_count: int) -> None:
        self.bar, self.job_count = bar, job_count
        self.finished_count = self.failure_count = 0

    def update_progress(self, fraction: float) -> None:
        self.bar.update(min(fraction, self.job_count - self.bar.n))

    @contextlib.contextmanager
    def count_frames(self, path: Path, frame_count: int) -> Iterator[Callable[[], None]]:
        """Show a second bar for one video, and provide the function to call after each frame."""
        name = console.escape_controls(path.name)
        with tqdm(desc=name, total=frame_count, unit="frame", leave=False, disable=None, smoothing=0) as frame_bar:

            def count_frame() -> None:
                frame_bar.update()
                self.update_progress(1 / max(frame_count, 1))

            yield count_frame

    def record_job(self, job: Job, error: BaseException | None) -> None:
        if isinstance(error, UserError | OSError):
            self.failure_count += 1
            console.print_notice(error)
        elif error:
            raise error
        else:
            for output in filter(None, (job.target, job.comparison)):
                console.print_result(output.path)
        self.finished_count += 1
        self.update_progress(max(self.finished_count - self.bar.n, 0))


@contextlib.contextmanager
def report_jobs(plan: Plan, output_directory: Path, noun: str = "photos") -> Iterator[JobReport]:
    """Print the skipped photos and the conflicts first. Exit with status 1 after any conflict or failed job."""
    photo_count = len(plan.jobs) + len(plan.conflicts) + plan.skipped_count
    if plan.skipped_count:
        console.print_notice(f"skipped {plan.skipped_count} of {photo_count} {noun}, up to date in {output_directory}")
    for conflict in plan.conflicts:
        console.print_notice(conflict)
    with tqdm(total=len(plan.jobs), unit=noun, bar_format=_BAR_FORMAT, leave=False, disable=None, smoothing=0) as bar:
        yield (report := JobReport(bar, len(plan.jobs)))
    exit_on_failures(report.failure_count + len(plan.conflicts), photo_count, noun)
