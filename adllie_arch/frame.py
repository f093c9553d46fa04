"""Shares the statistics that a network pools over its full input among the tiles of an image."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from torch import Tensor

_thread_state = threading.local()


class Statistics(list[Tensor]):
    """The `whole_frame` statistics of one forward pass, in call order, which is the same in every pass."""

    def __init__(self) -> None:
        self.additive_indices: list[int] = []  # indices of the additive statistics


def whole_frame(statistic: Tensor, additive: bool = False) -> Tensor:
    """Mark a per-sample value that is pooled over all pixels, and whose shape does not depend on their number.

    If it is `additive`, a plain sum that is used only up to scale, tiles receive the value of the full image. Otherwise
    they receive that of a subsampled copy, and the image is not tiled if subsampling changes the result.
    """
    statistics = getattr(_thread_state, "statistics", None)
    if statistics is None:
        return statistic
    statistic_index = len(statistics)
    statistics.append(statistic)
    statistics.additive_indices += [statistic_index] * additive
    return _thread_state.overrides[statistic_index] if _thread_state.overrides else statistic


@contextlib.contextmanager
def record_statistics(overrides: Sequence[Tensor] = ()) -> Iterator[Statistics]:
    """Record the `whole_frame` statistics of one pass in this thread. `overrides`, if not empty, replaces them."""
    _thread_state.statistics, _thread_state.overrides = Statistics(), overrides
    try:
        yield _thread_state.statistics
    finally:
        _thread_state.statistics, _thread_state.overrides = None, ()
