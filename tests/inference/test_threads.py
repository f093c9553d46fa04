import threading

import pytest

from adllie_model.inference.threads import MAX_QUEUED_PIXELS, PoolSize, WriteQueue, prefetch_items

TIMEOUT = 30


def test_write_queue_waits_for_a_task_whose_submission_was_interrupted(monkeypatch):
    has_started, has_exited, events = threading.Event(), threading.Event(), []
    start_thread = threading.Thread.start

    def start_and_interrupt(thread):
        start_thread(thread)
        assert has_started.wait(TIMEOUT)
        raise KeyboardInterrupt

    def write():
        has_started.set()
        has_exited.wait(0.2)
        events.append("written")

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt), WriteQueue(PoolSize(2, 2)) as queue:
        queue.submit_task(write, 1)
    events.append("exited")
    has_exited.set()
    assert events == ["written", "exited"]


def test_prefetch_keeps_the_order_and_raises_at_the_failed_item():
    last_loaded = threading.Event()

    def load(index):
        if index == 2:
            last_loaded.set()
            raise ValueError(index)
        assert last_loaded.wait(TIMEOUT)
        return index

    with prefetch_items(load, range(3), PoolSize(3, 3), int) as results:
        assert [next(results), next(results)] == [0, 1]
        with pytest.raises(ValueError, match="2"):
            next(results)


@pytest.mark.parametrize(("pixel_count", "expected_lead"), [(1, 8), (MAX_QUEUED_PIXELS, 1)])
def test_prefetch_is_bounded_by_length_and_by_pixels(pixel_count, expected_lead):
    loaded = []
    with prefetch_items(loaded.append, range(50), PoolSize(1, 8), lambda _: pixel_count) as results:
        leads = [len(loaded) - consumed_count for consumed_count, _ in enumerate(results, 1)]
    assert len(leads) == 50 and max(leads) <= expected_lead


def test_leaving_prefetch_early_stops_blocked_readers():
    thread_count = threading.active_count()
    with prefetch_items(int, range(50), PoolSize(4, 8), lambda _: MAX_QUEUED_PIXELS) as results:
        next(results)
    assert threading.active_count() <= thread_count


@pytest.mark.parametrize(("pixel_count", "expected_length"), [(1, 4), (MAX_QUEUED_PIXELS, 1)])
def test_write_queue_is_bounded_and_calls_back_in_order(pixel_count, expected_length):
    """Each task waits for the start of the one that overfills the queue, so the queue does fill."""
    started, finished = [threading.Event() for _ in range(12)], []

    def write(index):
        started[index].set()
        assert started[min(index + expected_length, 11)].wait(TIMEOUT)
        return index

    def record_result(future):
        finished.append(future.result())

    with WriteQueue(PoolSize(8, 4)) as queue:
        for index in range(12):
            queue.submit_task(lambda index=index: write(index), pixel_count, record_result)
            assert index + 1 - len(finished) <= expected_length
    assert finished == list(range(12))


def test_write_queue_raises_the_error_of_its_last_task():
    submitted = threading.Event()
    with pytest.raises(ZeroDivisionError), WriteQueue(PoolSize(2, 4)) as queue:
        queue.submit_task(lambda: submitted.wait(TIMEOUT) / 0, 1)
        submitted.set()
