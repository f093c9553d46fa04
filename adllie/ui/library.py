"""The uploaded photos. A background thread runs the network on each, and its result stays on disk."""

import contextlib
import dataclasses
import math
import os
import queue
import secrets
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
from PIL import Image

from adllie.pipeline import Restoration, restore_photos, sample_pixels
from adllie_arch.errors import UserError, summarize_error
from adllie_model.image_io.color import to_visible_srgb
from adllie_model.image_io.photo import Photo, read_photo
from adllie_model.image_io.pixels import ColorMode, DecodedImage, from_unit_range, to_unit_range
from adllie_model.inference.engine import Engine, ignore_progress

MAX_PHOTO_COUNT = 50  # each holds up to three file descriptors, and macOS allows a process 256 by default
MAX_STORAGE_BYTES = 10 * 10**9
OWNER_TIMEOUT_SECONDS = 3  # an open page lists its entries continuously
MIN_DRAFT_PIXELS, DRAFT_SIDE = 4_000_000, 900


def _reduce_array(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Return (H, W, C) as uint16, averaged by area. 8 bits would quantize the mean of dark pixels visibly."""
    height, width, channel_count = pixels.shape
    scale = min(max_side / max(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    result = np.empty((*size[::-1], channel_count), np.uint16)
    for channel in range(channel_count):
        plane = Image.fromarray(to_unit_range(pixels[..., channel])).resize(size, Image.Resampling.BOX)
        result[..., channel] = from_unit_range(np.asarray(plane), result.dtype)
    return result


def reduce_restoration(restoration: Restoration, max_side: int) -> Restoration:
    """Return `restoration` in sRGB, without metadata, and with no side over `max_side`."""
    photo, srgb, restored, input_gain = restoration
    alpha = photo.alpha[..., :1]
    has_alpha = photo.has_transparency and alpha.any()  # some programs leave an unused alpha channel at 0
    if has_alpha or max(srgb.shape[:2]) > max_side:
        srgb, restored = _reduce_array(srgb, max_side), _reduce_array(restored, max_side)
    mode: ColorMode = "L" if photo.color_mode == "L" else "RGB"
    color = srgb[..., : len(mode)]
    pixels = np.dstack([color, _reduce_array(alpha, max_side)]) if has_alpha else color
    reduced = Photo(pixels, mode, format=photo.format)  # `format` selects the camera curve
    return Restoration(reduced, srgb, restored, input_gain)


@dataclasses.dataclass(eq=False)
class Entry:
    """An uploaded photo. It is pending until it has `restored` or `error`."""

    identifier: str
    owner: str  # the token of the browser that uploaded it
    source: Path
    size: tuple[int, ...] = ()  # upright height and width
    progress: float | None = None  # None while it is queued
    draft: Restoration | None = None  # of a reduced copy, for the preview while a large photo is pending
    restored: Restoration | None = None
    exposure_reference: DecodedImage | None = None  # has the photo's automatic exposure, for `lock_exposure`
    warning: str | None = None
    error: str | None = None

    @property
    def preview_source(self) -> Restoration | None:
        draft = self.draft  # first, as it is cleared after `restored` is set
        return self.restored or draft

    def describe_error(self, error: BaseException) -> str:
        """Return one line that names the photo, but not the temporary directory."""
        message = summarize_error(error).replace(f"{self.source.parent}{os.sep}", "")
        return message if self.source.name in message else f"cannot enhance {self.source.name}: {message}"


class Library:
    """Stores each entry's files under `directory`. All methods are thread-safe. `draft_engine` restores the drafts."""

    def __init__(self, engine: Engine, directory: Path, draft_engine: Engine | None = None) -> None:
        self.engine, self.directory, self.draft_engine = engine, directory, draft_engine or engine
        self._entries: dict[str, Entry] = {}
        self._access_times: dict[str, float] = {}  # by owner
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        threading.Thread(target=self._process_queue, name="adllie-ui-network", daemon=True).start()

    def close(self) -> None:
        """Cancel the pending entries. The network stops after its current tile."""
        with self._lock:
            self._entries.clear()
        self._queue.put(None)

    def list_entries(self, owner: str) -> list[Entry]:
        """Return the entries of `owner`, and protect them from eviction for OWNER_TIMEOUT_SECONDS."""
        with self._lock:
            self._access_times[owner] = time.monotonic()
            return [entry for entry in self._entries.values() if entry.owner == owner]

    @contextlib.contextmanager
    def add_entry(self, owner: str, name: str, byte_count: int) -> Iterator[Entry]:
        """Provide an entry, to whose `source` the caller writes `byte_count` bytes, and then queue it."""
        if Path(name).name != name or name in ("", "..") or "\0" in name:
            raise UserError(f"{name!r} is not a file name: rename the file")
        self._ensure_capacity(owner, byte_count, is_new_photo=True)
        identifier = secrets.token_hex(8)
        entry = Entry(identifier, owner, self.directory / identifier / "source" / name)
        for directory in entry.source.parents[1], entry.source.parent:  # never recreates a closed `self.directory`
            directory.mkdir()
        try:
            yield entry
        except BaseException:
            self.remove_entry(entry)
            raise
        with self._lock:
            self._entries[identifier] = entry
        self._queue.put(entry)

    def remove_entry(self, entry: Entry) -> None:
        with self._lock:
            self._entries.pop(entry.identifier, None)
            self._delete_files(entry)

    def _delete_files(self, entry: Entry) -> None:
        with self._lock:
            shutil.rmtree(self.directory / entry.identifier, ignore_errors=True)

    def _ensure_capacity(self, owner: str, byte_count: int, is_new_photo: bool = False) -> None:
        """Evict the oldest entries of closed pages while a limit is exceeded. Raise UserError if none is left."""
        with self._lock:
            while True:
                if is_new_photo and len(self._entries) >= MAX_PHOTO_COUNT:
                    cause = f"the limit is {MAX_PHOTO_COUNT} photos"
                elif byte_count + self._count_bytes() > MAX_STORAGE_BYTES:
                    cause = f"temporary files would exceed {MAX_STORAGE_BYTES / 1e9:g} GB"
                else:
                    return
                deadline = time.monotonic() - OWNER_TIMEOUT_SECONDS
                active_owners = {owner, *(key for key, value in self._access_times.items() if value > deadline)}
                if not (evictable := [entry for entry in self._entries.values() if entry.owner not in active_owners]):
                    raise UserError(f"{cause}: remove some photos, or use `adllie enhance` on their directory")
                self.remove_entry(evictable[0])

    def _count_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())

    def _process_queue(self) -> None:
        while entry := self._queue.get():
            try:
                with contextlib.suppress(CancelledError):
                    self._restore_entry(entry)
            except Exception as error:  # it fails only its own entry
                if not isinstance(error, UserError | OSError | MemoryError):
                    traceback.print_exc()
                self._delete_files(entry)
                entry.error = entry.describe_error(error)
            entry.draft = None
            del entry  # or its files would stay mapped after its removal

    def _restore_entry(self, entry: Entry) -> None:
        def update_progress(fraction: float) -> None:
            if entry.identifier not in self._entries:
                raise CancelledError
            entry.progress = min((entry.progress or 0) + fraction, 1)

        def move_array(array: np.ndarray, name: str) -> np.ndarray:
            self._ensure_capacity(entry.owner, array.nbytes)
            np.save(path := self.directory / entry.identifier / f"{name}.npy", np.ascontiguousarray(array))
            return np.asarray(np.load(path, mmap_mode="r"))

        def restore_photo(engine: Engine, photo: Photo, progress_callback: Callable[[float], None]) -> Restoration:
            (result,) = restore_photos(engine, [photo], progress_callback)
            if isinstance(result, UserError):
                raise result
            return result

        update_progress(0)
        photo = read_photo(entry.source)
        entry.size = photo.pixels.shape[:2]
        if photo.ignored:
            entry.warning = f"{entry.source.name}: ignored its {', '.join(photo.ignored)}; keep the original"
        self._ensure_capacity(entry.owner, photo.pixels.nbytes + 6 * math.prod(entry.size))  # before the slow step
        srgb = to_visible_srgb(photo)
        entry.exposure_reference = Photo(sample_pixels(srgb), format=photo.format)  # `format` determines the input gain
        if math.prod(entry.size) >= MIN_DRAFT_PIXELS:
            reduced = Photo(_reduce_array(srgb, DRAFT_SIDE), format=photo.format)
            entry.draft = restore_photo(self.draft_engine, reduced, ignore_progress)
        del srgb  # it may be a copy, which the network's pass makes again
        _, srgb, restored, input_gain = restore_photo(self.engine, photo, update_progress)
        is_view = np.may_share_memory(srgb, photo.pixels)
        photo = photo.replace_fields(pixels=move_array(photo.pixels, "pixels"))
        srgb = to_visible_srgb(photo) if is_view else move_array(srgb, "srgb")
        entry.restored = Restoration(photo, srgb, move_array(restored, "restored"), input_gain)


@contextlib.contextmanager
def open_library(engine: Engine, draft_engine: Engine | None = None) -> Iterator[Library]:
    """Provide a library in a temporary directory that only the current user can read, and remove it on exit."""
    with tempfile.TemporaryDirectory(prefix="adllie-ui-", ignore_cleanup_errors=True) as parent:
        (directory := Path(parent, "active")).mkdir()
        try:
            with contextlib.closing(Library(engine, directory, draft_engine)) as library:
                yield library
        finally:
            with contextlib.suppress(OSError):  # after the rename, no running thread can add a file
                directory.rename(directory.with_name("closed"))
