"""Intercepts BasicSR's train and test runners, which both start by calling `parse_options`.

`python basicsr/train.py` defines its functions in `__main__`, after BasicSR is imported, so the wrapper replaces them
in its caller's globals. A run that uses no adllie class is passed through unchanged.
"""

import contextvars
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from basicsr.utils import get_time_str
from basicsr.utils import options as basicsr_options

from adllie_arch.errors import UserError
from adllie_arch.user_modules import import_user_modules, list_imported_modules
from adllie_model.data.storage import OPEN_LOCK, share_environment
from adllie_model.files import remove_partial_files
from adllie_model.host import dataloader, distributed, image_names, messages, option_file, resume, run_setup
from adllie_model.host.command_line import CommandLine, parse_command_line
from adllie_model.host.detection import is_adllie_run, mentions_adllie_type
from adllie_model.host.run_lock import list_output_directories, lock_output_directories
from adllie_model.host.wandb_logger import start_wandb_run
from adllie_model.option_files import resolve_imports
from adllie_model.overrides import override_items

_is_adllie_command = contextvars.ContextVar("is_adllie_command", default=False)

ParseResult = tuple[dict[str, Any], Any]  # the options and the parsed command line


def _share_lmdb_handles() -> None:
    """A stock dataset never closes its databases, and the lmdb package refuses to open one twice in a process."""
    backend_class = getattr(sys.modules.get("basicsr.utils.file_client"), "LmdbBackend", None)
    if backend_class is None:  # a fork without it
        return
    original_function = inspect.unwrap(backend_class.__init__)

    @functools.wraps(original_function)
    def open_and_share(self: Any, *args: Any, **kwargs: Any) -> None:
        with OPEN_LOCK:
            original_function(self, *args, **kwargs)
            for environment in self._client.values():
                share_environment(environment)

    backend_class.__init__ = open_and_share


def _replace_for_adllie_runs(runner_globals: dict[str, Any], name: str, replacement: Callable[..., Any]) -> None:
    """Dispatch a runner function to `replacement(original_function, opt, ...)` if `opt` uses adllie."""
    # Not inspect.unwrap, which would also remove BasicSR's @master_only.
    original_function = getattr(runner_globals[name], "original_function", runner_globals[name])

    @functools.wraps(original_function)
    def dispatch(opt: dict[str, Any], *args: Any) -> Any:
        if opt.get("uses_adllie"):
            return replacement(original_function, opt, *args)
        return original_function(opt, *args)

    vars(dispatch)["original_function"] = original_function
    runner_globals[name] = dispatch


def _start_training(option_path: str, original_function: Any, opt: dict[str, Any]) -> dict[str, Any] | None:
    """Validate the run, and return the state to resume from, if any."""
    # train_pipeline has just reset it, and puts tb_logger/ there.
    opt["root_path"] = str(opt.get("tensorboard_root") or Path.cwd())
    lock_output_directories(opt, only_existing=True)  # before a state is read, which a live run could prune
    state = resume.load_resume_state(opt)
    run_setup.validate_run(opt)
    lock_output_directories(opt)
    distributed.require_same_start_iteration(state["iter"] if state else 0)
    if state is None:
        run_setup.reject_inputs_in_run_directory(option_path, opt)
    elif opt["rank"] == 0:  # the runner creates no directories when it resumes, even under a new name
        for directory in (Path(opt["path"][key]) for key in ("models", "training_states")):
            directory.mkdir(parents=True, exist_ok=True)
            remove_partial_files(directory)
        if not opt["resumed"]["is_automatic"]:
            resume.archive_stale_files(opt["path"], state["iter"])
    return state


def _create_run_directory(original_function: Any, opt: dict[str, Any]) -> None:
    lock_output_directories(opt)
    while any(Path(f"{path}_archived_{get_time_str()}").exists() for path in list_output_directories(opt)):
        time.sleep(0.1)  # BasicSR's archive names have a resolution of one second
    original_function(opt)


def _patch_runner_functions(runner_globals: dict[str, Any], option_path: str) -> None:
    """Replace the functions that the script defines. A script of another project may lack some."""
    replacements: dict[str, Callable[..., Any]] = {
        # It renames a run directory even while another process is writing to it, to a name that may exist.
        "make_exp_dirs": _create_run_directory,
        "build_model": image_names.build_model,  # SRModel saves the results of a/0.png and b/0.png under one name
        "init_wandb_logger": start_wandb_run,  # it calls wandb.util.generate_id, which wandb 0.32 lacks
        # It requires a GPU, and searches another directory than it saves to. It is also the last call before an
        # earlier run is renamed, so the options are validated there.
        "load_resume_state": functools.partial(_start_training, option_path),
        # It counts partial batches that the loader drops, and repeats the seeds of an epoch.
        "create_train_val_dataloader": dataloader.create_dataloaders,
    }
    for name in replacements.keys() & runner_globals.keys():
        _replace_for_adllie_runs(runner_globals, name, replacements[name])
    if "get_root_logger" in runner_globals:
        messages.patch_log_handler(runner_globals)
    if "copy_opt_file" in runner_globals:  # it decodes by the locale, and fails on a resume from its own copy
        runner_globals["copy_opt_file"] = option_file.copy_option_file


def _read_document(command_line: CommandLine) -> dict[str, Any] | None:
    """Return the options of a run that uses adllie or its command line. For any other program, return None."""
    try:
        document = option_file.read_option_file(command_line)
    except (UserError, OSError):
        if not _is_adllie_command.get() and not mentions_adllie_type(command_line):
            return None
        messages.install_exception_hooks()
        raise
    return document if _is_adllie_command.get() or is_adllie_run(document) else None


def _parse_document(
    original_function: Any, command_line: CommandLine, document: dict[str, Any], root_path: str, is_train: bool
) -> ParseResult:
    messages.install_exception_hooks()
    document = option_file.normalize_options(document, is_train)
    import_user_modules(resolve_imports(document, command_line.option_path))
    if modules := list_imported_modules():  # with those of --import, for the run's log
        document["imports"] = modules
    directories = {key: document["path"].pop(key, None) for key in ("experiments_root", "results_root")}
    with option_file.substitute_document(command_line, document), distributed.extend_timeout():
        opt, args = original_function(root_path, is_train)
    opt["uses_adllie"] = True
    run_setup.apply_run_defaults(opt, root_path, directories["experiments_root" if is_train else "results_root"])
    return opt, args


def check_run(option_path: Path) -> dict[str, Any]:
    """Parse and validate a training file as `adllie train` does, without writing any file. Return its options."""
    with override_items(vars(sys), argv=["adllie train", "-opt", str(option_path)]):
        command_line = parse_command_line()
    document = option_file.read_option_file(command_line)
    opt, _ = _parse_document(inspect.unwrap(basicsr_options.parse_options), command_line, document, os.getcwd(), True)
    run_setup.validate_run(opt)
    return opt


def _patch_option_parser() -> None:
    """It rejects --local-rank, and puts outputs beside BasicSR's package, often in site-packages."""
    original_function = inspect.unwrap(basicsr_options.parse_options)

    @functools.wraps(original_function)
    def parse_options(root_path: str, is_train: bool = True) -> ParseResult:
        distributed.normalize_local_rank_flag()
        command_line = parse_command_line()
        if (document := _read_document(command_line)) is None:
            return original_function(root_path, is_train)
        opt, args = _parse_document(original_function, command_line, document, root_path, is_train)
        _patch_runner_functions(sys._getframe(1).f_globals, args.opt)
        if not is_train:
            run_setup.validate_run(opt)
        return opt, args

    for name in ("basicsr.utils.options", "basicsr.train", "basicsr.test"):
        if name in sys.modules:
            vars(sys.modules[name])["parse_options"] = parse_options


def patch_runners() -> None:
    """Patch BasicSR's runners, unless this is a fork with another `parse_options` signature."""
    parser = getattr(basicsr_options, "parse_options", None)
    if parser and list(inspect.signature(parser).parameters) == ["root_path", "is_train"]:
        _patch_option_parser()
        distributed.patch_init_dist()
        _share_lmdb_handles()


def run_pipeline(runner: str, arguments: list[str]) -> None:
    """Run BasicSR's `train` or `test` pipeline as an adllie run, whichever types its option file selects."""
    sys.argv = [f"adllie {runner}", *arguments]
    token = _is_adllie_command.set(True)
    try:
        getattr(sys.modules[f"basicsr.{runner}"], f"{runner}_pipeline")(os.getcwd())
    finally:
        _is_adllie_command.reset(token)
