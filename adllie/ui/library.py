"""The uploaded photos. A background thread runs the network on each, and its result stays on disk."""

import contextlib
import dataclasses
import os
import queue
import secrets
import shutil
import threading
import traceback
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np

from adllie.photos.enhance import RestoredPhoto
from adllie.photos.image_types import decode_input
from adllie.photos.input_gain import sample_photo
from adllie.photos.transparency import to_visible_srgb
from adllie.ui.previews import reduce_array
from adllie.ui.storage import Storage
from adllie_arch.errors import UserError, summarize_error
from adllie_model.image_io.decoded_image import DecodedImage
from adllie_model.image_io.formats.camera_raw import RAW_FORMAT
from adllie_model.image_io.photo import Photo
from adllie_model.inference.engine import Engine

MAX_PHOTO_COUNT = 50  # each holds up to three file descriptors, and macOS allows a process 256 by default
MIN_DRAFT_PIXELS, DRAFT_SIDE = 4_000_000, 900


@dataclasses.dataclass(eq=False)
class Entry:
    """An uploaded photo. It is pending until it has `restored` or `error`."""

    identifier: str
    owner: str  # the token of the browser that uploaded it
    source: Path
    progress: float | None = None  # None while it is queued
    draft: RestoredPhoto | None = None  # of a reduced copy, for the preview while a large photo is pending
    restored: RestoredPhoto | None = None
    exposure_reference: DecodedImage | None = None  # has the photo's automatic exposure, for `lock_exposure`
    is_raw: bool = False
    warning: str | None = None
    error: str | None = None

    @property
    def is_pending(self) -> bool:
        return self.restored is None and self.error is None

    @property
    def preview_source(self) -> RestoredPhoto | None:
        draft = self.draft  # first, as it is cleared after `restored` is set
        return self.restored or draft

    def describe_error(self, error: BaseException) -> str:
        """Return one line that names the photo, but not the temporary directory."""
        message = summarize_error(error).replace(f"{self.source.parent}{os.sep}", "")
        return message if self.source.name in message else f"cannot enhance {self.source.name}: {message}"


class Library:
    """All methods are thread-safe. An owner can access only its own entries."""

    def __init__(self, engine: Engine, storage: Storage) -> None:
        self.engine, self.storage = engine, storage
        self._entries: dict[str, Entry] = {}
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        threading.Thread(target=self._process_queue, name="adllie-ui-network", daemon=True).start()

    def close(self) -> None:
        """Cancel the pending entries. The network stops after its current tile."""
        with self._lock:
            self._entries.clear()
        self._queue.put(None)

    def list_entries(self, owner: str) -> list[Entry]:
        with self._lock:
            return [entry for entry in self._entries.values() if entry.owner == owner]

    def find_entry(self, owner: str, identifier: str | None) -> Entry | None:
        return next((entry for entry in self.list_entries(owner) if entry.identifier == identifier), None)

    def add_uploads(self, owner: str, paths: list[Path]) -> list[Entry]:
        """Move `paths` into the library and queue them. If they exceed MAX_PHOTO_COUNT, delete them all instead."""
        paths = [path for path in dict.fromkeys(paths) if path.is_file()]  # a quick second drop repeats moved files
        entries = []
        with self._lock:
            if len(self._entries) + len(paths) > MAX_PHOTO_COUNT:
                for path in paths:
                    path.unlink(missing_ok=True)
                raise UserError(
                    f"the limit is {MAX_PHOTO_COUNT} photos, and these make {len(self._entries) + len(paths)}: "
                    "remove some, or use `adllie enhance` on their directory"
                )
            for path in paths:
                identifier = secrets.token_hex(8)
                (directory := self.storage.photo_directory / identifier / "source").mkdir(parents=True)
                entries.append(entry := Entry(identifier, owner, path.rename(directory / path.name)))
                self._entries[identifier] = entry
                self._queue.put(entry)
        return entries

    def remove_entry(self, entry: Entry) -> None:
        with self._lock:
            self._entries.pop(entry.identifier, None)
        self._delete_files(entry)

    def _delete_files(self, entry: Entry) -> None:
        shutil.rmtree(self.storage.photo_directory / entry.identifier, ignore_errors=True)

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

    def _prepare_preview(self, entry: Entry, photo: DecodedImage) -> None:
        srgb_photo = Photo(to_visible_srgb(photo), format=photo.format)  # `format` determines the input gain
        entry.exposure_reference = sample_photo(srgb_photo)
        if photo.pixels[..., 0].size >= MIN_DRAFT_PIXELS:
            reduced = srgb_photo.replace_fields(pixels=reduce_array(srgb_photo.pixels, DRAFT_SIDE))
            entry.draft = RestoredPhoto(decode_input(reduced), self.engine)

    def _restore_entry(self, entry: Entry) -> None:
        def update_progress(fraction: float) -> None:
            if entry.identifier not in self._entries:
                raise CancelledError
            entry.progress = min((entry.progress or 0) + fraction, 1)

        def move_array(array: np.ndarray, name: str) -> np.ndarray:
            return self.storage.move_to_disk(array, self.storage.photo_directory / entry.identifier / f"{name}.npy")

        def move_edit(
            photo: DecodedImage, before: np.ndarray, after: np.ndarray
        ) -> tuple[DecodedImage, np.ndarray, np.ndarray]:
            is_view = np.may_share_memory(before, photo.pixels)
            photo = photo.replace_fields(pixels=move_array(photo.pixels, "pixels"))
            before = to_visible_srgb(photo) if is_view else move_array(before, "before")
            return photo, before, move_array(after, "after")

        update_progress(0)
        decoded = decode_input(entry.source)
        (photo,) = decoded.photos
        entry.is_raw = photo.format == RAW_FORMAT
        if photo.omitted_image_count:
            entry.warning = f"{entry.source.name} has several images: only the primary one is used"
        self.storage.check_capacity(photo.pixels.nbytes + 6 * photo.pixels[..., 0].size)  # before the slow step
        self._prepare_preview(entry, photo)
        entry.restored = RestoredPhoto(decoded, self.engine, update_progress).map_edits(move_edit)
