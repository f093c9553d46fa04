"""Plans a sweep: a training job and a test job for each row and seed of one option file."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from adllie.ablation.digests import compute_code_digest
from adllie.ablation.effective_options import compute_effective_options
from adllie.ablation.jobs import Job
from adllie.ablation.option_blocks import Options, rescale_schedule
from adllie.ablation.rows import Rows
from adllie_arch.errors import UserError, suggest_alternative
from adllie_model.host.command_line import apply_overrides
from adllie_model.metrics.registry import get_metric_options
from adllie_model.option_files import resolve_imports
from adllie_model.options import convert_numeric_strings, parse_block
from adllie_model.yaml_loading import load_yaml_file

OptionCheck = Callable[[Options], Options]  # validates training options, and returns them with the run's defaults

_TOP_LEVEL_KEYS = (
    "model_type",
    "scale",
    "num_gpu",
    "imports",
    "datasets",
    "network_g",
    "path",
    "train",
    "val",
    "logger",
)
_RESERVED_KEYS = {"name": "rows are named by --grid or --rows", "manual_seed": "use --seeds"}
_TEST_KEYS = ("imports", "scale", "num_gpu", "network_g")
_MAX_STEM_BYTES = 100


def read_training_options(path: Path) -> Options:
    if not path.is_file():
        raise UserError(f"there is no option file {path}: check the path")
    document = load_yaml_file(path)
    if not isinstance(document, dict) or not isinstance(document.get("train"), dict):
        raise UserError(f"{path} has no train block: pass a training option file")
    return document


def _convert_to_stem(row_name: str) -> str:
    """Return the part of a run's directory name that identifies its row."""
    stem = re.sub(r"[^\w=+.-]+", "_", row_name).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    # BasicSR disables TensorBoard if a name contains "debug".
    return stem.strip("_=+.-").replace("debug", "Debug") or "row"


def _check_top_level_keys(document: Options, assignments: Sequence[str]) -> None:
    """A run ignores an unknown top-level key, so its row would silently equal the baseline."""
    for assignment in assignments:
        key = assignment.partition("=")[0].strip()
        if key in _RESERVED_KEYS:
            raise UserError(f"{key} cannot be set in a sweep: {_RESERVED_KEYS[key]}")
        if key.isidentifier() and key not in (*document, *_TOP_LEVEL_KEYS):
            remedy = suggest_alternative(key, _TOP_LEVEL_KEYS)
            raise UserError(f"{key} is not a top-level key: write its path, such as train:optim_g:lr, or {remedy}")


def _reject_ineffective_keys(rows: Rows, options: Mapping[str, Options]) -> None:
    """Raise UserError for a key if all rows that differ only in that key have equal effective options."""
    for key in sorted({assignment.partition("=")[0] for assignments in rows.values() for assignment in assignments}):
        groups: dict[frozenset[str], list[str]] = {}
        for name, assignments in rows.items():
            groups.setdefault(frozenset(item for item in assignments if item.partition("=")[0] != key), []).append(name)
        pairs = [(first, name) for first, *names in groups.values() for name in names if rows[name] != rows[first]]
        if pairs and all(options[first] == options[name] for first, name in pairs):
            cause = "{} has no effect, so the rows '{}' and '{}' are equivalent".format(key, *pairs[0])
            raise UserError(f"{cause}: remove it, or change the option that overrides or disables it")


@dataclass(frozen=True)
class Sweep:
    option_path: Path
    output_directory: Path
    seeds: Sequence[int]
    settings: Sequence[str] = ()  # KEY=VALUE, applied before each row's
    imports: Sequence[str] = ()  # in addition to the file's
    total_iter: int | None = None
    gpu_count: int = 1
    metrics: Mapping[str, Options] = field(default_factory=dict)  # replaces val.metrics in the test jobs

    def _build_training_options(self, document: Options, assignments: Sequence[str]) -> Options:
        opt, assignments = copy.deepcopy(document), [*self.settings, *assignments]
        _check_top_level_keys(opt, assignments)
        apply_overrides(opt, assignments)
        opt = convert_numeric_strings(opt) | {"name": "sweep"}
        opt["imports"] = [*resolve_imports(opt, self.option_path), *self.imports]
        for key in ("datasets", "path", "train", "logger"):
            opt[key] = parse_block(opt.get(key), key)
        opt["logger"].setdefault("use_tb_logger", True)
        if opt["path"].get("resume_state"):
            raise UserError("path.resume_state would give every run the same seed: use path.pretrain_network_g")
        if not any(block for key, block in opt["datasets"].items() if key != "train"):
            raise UserError("there is no datasets.val to score the runs on: add one")
        return opt

    def _build_test_options(self, opt: Options, checked_opt: Options) -> Options:
        """Every run is tested with one seed, so that synthesized inputs are the same for all."""
        datasets = {  # the check renames a set that contains training images
            key: opt["datasets"][key] | {"name": block["name"]}
            for key, block in checked_opt["datasets"].items()
            if key != "train"
        }
        val = {key: value for key, value in parse_block(opt.get("val"), "val").items() if key != "val_freq"}
        default_metrics = {name: get_metric_options(name) for name in ("psnr", "ssim")}
        val["metrics"] = dict(self.metrics or val.get("metrics") or default_metrics)
        shared = {key: opt[key] for key in _TEST_KEYS if key in opt}
        blocks = {"datasets": datasets, "path": {}, "val": {"save_img": False} | val}
        return {"model_type": "ADLLIEModel", "manual_seed": 0, **shared, **blocks}

    def _plan_row(self, name: str, opt: Options, checked_opt: Options) -> dict[int, Job]:
        if self.total_iter:  # after the check, which guarantees the types of the keys that are scaled
            rescale_schedule(opt, self.total_iter)
            rescale_schedule(checked_opt, self.total_iter)
        test_opt, tests = self._build_test_options(opt, checked_opt), {}
        for seed in self.seeds:
            stem = f"{_convert_to_stem(name)}_seed{seed}"
            training = Job.from_options(stem, opt | {"manual_seed": seed}, self.output_directory, self.gpu_count)
            tests[seed] = Job.from_options(training.name, test_opt, self.output_directory, dependency=training)
        return tests

    def plan_tests(
        self, rows: Rows, check_options: OptionCheck
    ) -> tuple[dict[str, dict[int, Job]], dict[str, Options]]:
        """Validate every row, and return its test job for each seed and its effective options. Nothing is written."""
        document, tests = read_training_options(self.option_path), {}
        options = {}
        for name, assignments in tqdm(rows.items(), "Checking", unit="row", leave=False, disable=None):
            try:
                opt = self._build_training_options(document, assignments)
                checked_opt = check_options(opt)
                tests[name] = self._plan_row(name, opt, checked_opt)
            except UserError as error:
                raise UserError(f"row '{name}': {str(error).replace('--force_yml', 'the sweep')}") from None
            source_digests = [compute_code_digest(True)[:10], tests[name][self.seeds[0]].import_digest]
            options[name] = compute_effective_options(checked_opt) | {"GPUs": self.gpu_count, "source": source_digests}
        _reject_ineffective_keys(rows, options)
        return tests, options
