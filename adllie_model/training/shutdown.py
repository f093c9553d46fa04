"""Turns SIGTERM and Ctrl-C into a request to stop between two steps, on which all ranks agree."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DEBOUNCE_SECONDS = 1.0  # launchers forward signals, so one Ctrl-C can arrive twice
_MAX_PENDING_STEPS = 8  # the most steps that the host may run ahead of the device


class _Interrupted(BaseException):
    """Not an Exception, which the interrupted code might catch."""


class RunStatus(NamedTuple):
    signal: int = 0  # the number of a signal that any rank has received
    streak: int = 0  # consecutive skipped steps
    iteration: int = 0  # at which the status was sampled


class ShutdownHandler:
    """Records shutdown signals, and shares them and the skip streak between ranks."""

    def __init__(self, streak: Tensor, distributed: bool) -> None:
        self.streak, self.distributed = streak, distributed
        self.signal_number, self.received_at, self.is_interruptible = 0, 0.0, False
        self.previous_handlers: dict[signal.Signals, Any] = {}
        self.pending_statuses: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def install_handlers(self) -> None:
        if not self.previous_handlers and threading.current_thread() is threading.main_thread():
            self.previous_handlers = {number: signal.signal(number, self._handle_signal) for number in _SIGNALS}

    def close(self) -> None:
        while self.previous_handlers:
            number, handler = self.previous_handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self.received_at = number, time.monotonic()
            with contextlib.suppress(OSError):  # Ctrl-C also terminates a `tee` that we write to
                os.write(2, b"Saving, then stopping. Ctrl-C now quits without saving.\n")
            if self.is_interruptible:
                raise _Interrupted
        elif number == signal.SIGINT and time.monotonic() > self.received_at + _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Exit the block as soon as a signal arrives, as it may outlast a scheduler's grace period."""
        with contextlib.suppress(_Interrupted):
            try:
                self.is_interruptible = True
                yield
            finally:
                self.is_interruptible = False

    def poll(self, iteration: int, wait: bool = False) -> RunStatus:
        """Every rank must call this, and all get the same status. On a GPU it is a few steps old, unless `wait`."""
        new_full = self.streak.new_full  # unlike a copy from the host, this does not synchronize
        status = torch.stack([new_full((), self.signal_number), self.streak, new_full((), iteration)])
        if self.distributed:
            torch.distributed.all_reduce(status, torch.distributed.ReduceOp.MAX)
        if status.is_cuda and not wait:
            self.pending_statuses.append(
                (status.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event())
            )
            if len(self.pending_statuses) <= _MAX_PENDING_STEPS:
                return RunStatus()
            status, copy_event = self.pending_statuses.popleft()
            copy_event.synchronize()
        return RunStatus(*status.tolist())


def _exit_on_parent_signal(parent_pid: int | None) -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent_pid:
        pass
    os._exit(0)


def ignore_signals_in_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Terminals and schedulers also signal DataLoader workers, whose exit would abort the run before it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # SIGTERM cannot be ignored entirely: the parent uses it to terminate its workers
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        parent = multiprocessing.parent_process()
        threading.Thread(target=_exit_on_parent_signal, args=[parent and parent.pid], daemon=True).start()
    if worker_init_fn:
        worker_init_fn(worker_id)
