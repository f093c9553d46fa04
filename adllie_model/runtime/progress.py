"""Reports on a long compilation, in lines that suit a log file as well as a terminal."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import torch

_INTERVAL_SECONDS = 15


def _count_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def report_compile_progress(log: Callable[[str], object], cache_directory: str) -> Iterator[None]:
    """Log the start, the elapsed time at intervals, and the end of the block, which triggers the compilation."""
    start_time, initial_count, finished = time.monotonic(), _count_graphs(), threading.Event()

    def log_periodically() -> None:
        while not finished.wait(_INTERVAL_SECONDS):
            graph_count = _count_graphs() - initial_count
            detail = f" Forward graphs finished: {graph_count}." if graph_count else ""
            log(f"Still compiling after {time.monotonic() - start_time:.0f} s.{detail}")

    log(f"Compiling the step for this batch shape. That can take minutes; later runs reuse {cache_directory}.")
    thread = threading.Thread(target=log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    log(f"Compiled in {time.monotonic() - start_time:.0f} s.")
