"""Overlaps decoding and encoding with the network, in bounded host memory."""

import contextlib
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

MAX_QUEUED_PIXELS = 2**26  # per queue


class PoolSize(NamedTuple):
    thread_count: int
    queue_length: int  # images


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_reader_pool(device: torch.device) -> PoolSize:
    """On a CPU the network is the bottleneck and needs the cores. Elsewhere the queue holds a whole batch."""
    return PoolSize(1, 1) if device.type == "cpu" else PoolSize(min(max(count_cores() // 2, 1), 8), 32)


def choose_writer_pool(device: torch.device) -> PoolSize:
    """Encoding a PNG takes about four times as long as decoding it, so writers get all cores but the network's."""
    return PoolSize(1, 1) if device.type == "cpu" else PoolSize(min(max(count_cores() - 1, 1), 16), 48)


class _PixelLimit:
    """Blocks readers while the loaded, unconsumed images exceed MAX_QUEUED_PIXELS."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.queued_pixels = 0
        self.next_index: float = 0  # the consumer needs this item next, so it is never blocked

    def wait_for_capacity(self, index: int) -> None:
        with self.condition:
            self.condition.wait_for(lambda: index <= self.next_index or self.queued_pixels < MAX_QUEUED_PIXELS)

    def update_counts(self, pixel_change: int, index_change: float = 0) -> None:
        with self.condition:
            self.queued_pixels += pixel_change
            self.next_index += index_change
            self.condition.notify_all()


@contextlib.contextmanager
def prefetch_items(
    load: Callable[[Item], Loaded],
    items: Iterable[Item],
    pool_size: PoolSize,
    count_pixels: Callable[[Loaded], int] = lambda loaded: 0,
) -> Iterator[Iterator[Loaded]]:
    """Provide `map(load, items)`, computed ahead in threads. An exception is raised at its item's position."""
    executor, limit = ThreadPoolExecutor(pool_size.thread_count), _PixelLimit()

    def load_within_limit(index: int, item: Item) -> Loaded:
        limit.wait_for_capacity(index)
        loaded = load(item)
        limit.update_counts(count_pixels(loaded))
        return loaded

    def consume_future(future: Future[Loaded]) -> Loaded:
        loaded = future.result()
        limit.update_counts(-count_pixels(loaded), 1)
        return loaded

    def iterate_results() -> Iterator[Loaded]:
        futures: deque[Future[Loaded]] = deque()
        for index, item in enumerate(items):
            futures.append(executor.submit(load_within_limit, index, item))
            if len(futures) > pool_size.queue_length:
                yield consume_future(futures.popleft())
        while futures:
            yield consume_future(futures.popleft())

    try:
        yield iterate_results()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        limit.update_counts(0, math.inf)  # unblocks the running readers
        executor.shutdown()


@contextlib.contextmanager
def prefetch_iterator(items: Iterator[Item], queue_length: int) -> Iterator[Iterator[Item]]:
    """Provide `items`, none of which may be None, while one thread advances the iterator ahead of the consumer."""
    with prefetch_items(lambda _: next(items, None), itertools.count(), PoolSize(1, queue_length)) as results:
        yield iter(results.__next__, None)


class WriteQueue:
    """Runs tasks in threads. Leaving the `with` block waits for all; an exception cancels those not started."""

    def __init__(self, pool_size: PoolSize) -> None:
        self.executor, self.queue_length = ThreadPoolExecutor(pool_size.thread_count), pool_size.queue_length
        self.pending: deque[tuple[Future[None], int, Callable[[Future[None]], object]]] = deque()
        self.thread_count, self.permits = pool_size.thread_count, threading.Semaphore(pool_size.thread_count)

    def _run_task(self, task: Callable[[], None]) -> None:
        if not self.permits.acquire(blocking=False):  # only after `__exit__` has begun to cancel tasks
            raise CancelledError
        try:
            return task()
        finally:
            self.permits.release()

    def submit_task(
        self, task: Callable[[], None], pixel_count: int, callback: Callable[[Future[None]], object] = Future.result
    ) -> None:
        """Block while the queue is full.

        Each `callback` gets its finished future in the submitting thread, in submission order. The default one raises
        the task's exception.
        """
        self.pending.append((self.executor.submit(self._run_task, task), pixel_count, callback))
        while self.pending and (self.pending[0][0].done() or self._is_full()):
            self._finish_oldest()

    def _is_full(self) -> bool:
        queued_pixels = sum(pixel_count for _, pixel_count, _ in self.pending)
        return len(self.pending) > (self.queue_length if queued_pixels <= MAX_QUEUED_PIXELS else 1)

    def _finish_oldest(self) -> None:
        future, _, callback = self.pending.popleft()
        future.exception()  # waits, without raising
        callback(future)

    def __enter__(self) -> "WriteQueue":
        return self

    def __exit__(self, exception_type: Any, *exception_details: Any) -> None:
        try:
            while self.pending and exception_type is None:
                self._finish_oldest()
        finally:
            self.executor.shutdown(cancel_futures=True)
            for _ in range(self.thread_count):  # `shutdown` does not join a thread if a signal interrupted its start
                self.permits.acquire()
