"""Reports progress: a bar for a loop, and lines that suit a log file for a long compilation."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from tqdm import tqdm

_INTERVAL_SECONDS = 15


def track_progress(items: Iterable | None, description: str, total: int | None = None, initial: int = 0) -> tqdm:
    """Return a progress bar. It shows only on a terminal, and only if adllie's INFO records are enabled."""
    is_hidden = None if logging.getLogger(__name__).isEnabledFor(logging.INFO) else True
    return tqdm(items, description, total, leave=False, delay=1, disable=is_hidden, initial=initial)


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
