"""Runs Python and training in child processes, for tests that need a fresh interpreter or send signals."""

import contextlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import basicsr
import torch

from tests.conftest import load_checkpoint, write_options

BASICSR_DIRECTORY = Path(basicsr.__file__).parent
_FORK_SERVER = multiprocessing.get_context("forkserver")  # imports BasicSR once for all runs
_FORK_SERVER.set_forkserver_preload(["adllie_model.plugin.model", "hypothesis", "pytest", "torch._dynamo"])


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=900)


def run_torchrun(*arguments, cwd, rank_count=2):
    return run_python(
        "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={rank_count}", *arguments, cwd=cwd
    )


def run_forked(function, *argument_lists):
    """Call `function` with each list of arguments, in concurrent processes. Return their exit codes."""
    processes = [_FORK_SERVER.Process(target=function, args=arguments) for arguments in argument_lists]
    try:
        for process in processes:
            process.start()
        return [wait_for_exit(process) for process in processes]
    finally:
        for process in filter(multiprocessing.Process.is_alive, processes):
            process.kill()


def _run_training(arguments, file_size_limit):
    os.setsid()
    os.dup2(os.open("output.txt", os.O_WRONLY | os.O_APPEND), 2)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    torch.set_num_threads(1)
    sys.argv = ["train.py", *arguments]
    basicsr.train.train_pipeline(os.getcwd())


@contextlib.contextmanager
def start_training(opt, *arguments, file_size_limit=None):
    """Start a run in the current directory, as a process group leader. Its stderr goes to output.txt."""
    Path("output.txt").write_text("")
    process = _FORK_SERVER.Process(
        target=_run_training, args=(["-opt", write_options(opt, Path()), *arguments], file_size_limit)
    )
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def read_output():
    return Path("output.txt").read_text()


def wait_for_exit(process):
    process.join(300)
    return process.exitcode


def wait_until(condition, process):
    """Return True once `condition()` holds, or False if the process exits first."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, read_output()
        if not process.is_alive():
            return False
        time.sleep(0.001)
    return True


def assert_resume_matches_uninterrupted_run(opt):
    for options, arguments in ((opt, ["--auto_resume"]), (opt | {"name": "uninterrupted"}, [])):
        with start_training(options, *arguments) as process:
            assert wait_for_exit(process) == 0, read_output()
        assert ("Resuming training" in read_output()) == bool(arguments)
    for key in ("params", "params_ema"):
        torch.testing.assert_close(load_checkpoint()[key], load_checkpoint(name="uninterrupted")[key], rtol=0, atol=0)
