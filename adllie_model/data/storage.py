"""One interface for both kinds of data root: a directory tree and an LMDB."""

import contextlib
import copy
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import cv2
import lmdb
import numpy as np

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.text_lists import read_lines
from adllie_model.data.tiled_image import TiledImage
from adllie_model.image_io.discovery import is_ignored_file, list_files
from adllie_model.image_io.images import ARRAY_SUFFIX, decode_array, decode_image, exceeds_unit_range, read_size
from adllie_model.image_io.photo import SUFFIXES

OPEN_LOCK = threading.RLock()
_shared_environments: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
META_INFO_FILE, THUMBNAILS_FILE, TILES_FILE = "meta_info.txt", "thumbnails.npz", "tiles.bin"
DATABASE_NAMES = ("lq.lmdb", "gt.lmdb")
PARTIAL_DIRECTORY = ".partial"  # where a conversion writes until it is complete
_META_LINE = re.compile(r"(.+)\.\w+ \( *(\d+), *(\d+)[\d, ]*\)( \d+)?")
THREAD_COUNT = min(os.cpu_count() or 1, 16)  # for decoding, during which OpenCV releases the GIL
_SID_DIRECTORY = re.compile(r"(short|long)_sid", re.IGNORECASE)
_SAMPLED_ARRAY_COUNT = 32

Entry = tuple[str, str]  # an image's name, which is its path without the suffix, and its address in the store


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return a (32, 48) uint8 grayscale version of an RGB image."""
    gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (48, 32), interpolation=cv2.INTER_AREA)
    return gray if gray.dtype == np.uint8 else (gray / 257).round().astype(np.uint8)


def _identify_database(root: str | Path) -> tuple[int, int]:
    """Unlike a path, the inode tells a rebuilt database from the one that a handle still maps."""
    status = Path(root, "data.mdb").stat()
    return status.st_dev, status.st_ino


def share_environment(environment: Any) -> None:
    """Read through this handle for as long as its owner keeps it."""
    _shared_environments[_identify_database(environment.path())] = environment


@contextlib.contextmanager
def open_environment(root: Path) -> Iterator[Any]:
    """Our own handle is closed at once: it would block other readers, and every page read through it stays resident."""
    with OPEN_LOCK:
        if (shared := _shared_environments.get(_identify_database(root))) is not None:
            yield shared
            return
        with lmdb.open(str(root), readonly=True, lock=False) as environment:
            yield environment


def make_lmdb_key(name: str) -> str:
    """Percent-encode a name into the ASCII, dot-free form that BasicSR's own reader needs."""
    return quote(name, safe="/ ()+,=@", errors="surrogateescape").replace(".", "%2E")


class DirectoryStore:
    """The images in a directory tree."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_entries(self) -> list[Entry]:
        """Return each image's name, which is its path without the suffix, and its address for `read_bytes`."""
        return self._entries

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        images, arrays = [], []
        for address in list_files(self.root):
            name, suffix = os.path.splitext(address)
            if suffix.lower() in SUFFIXES:
                images.append((name, address))
            elif suffix.lower() == ARRAY_SUFFIX:
                arrays.append((name, address))
        return max(images, arrays, key=len)  # the less frequent file type is ignored

    def make_subset(self, entries: list[Entry]) -> "DirectoryStore":
        """Return a view that lists only these entries."""
        view = copy.copy(self)
        view._entries = entries
        return view

    def read_bytes(self, address: str) -> bytes:
        try:
            return (self.root / address).read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {self.root / address} ({error.strerror}): restore or remove it") from None

    @functools.cached_property
    def _has_bright_array(self) -> bool:
        entries = self.list_entries()
        sampled_entries = entries[:: len(entries) // _SAMPLED_ARRAY_COUNT + 1]
        return any(exceeds_unit_range(self.root / address) for _, address in sampled_entries)

    def is_8bit_range(self, address: str) -> bool:
        """Return True if a very dark array is known to be in [0, 255], from SID's directories or the other arrays."""
        return any(map(_SID_DIRECTORY.match, (self.root / address).absolute().parts[-3:-1])) or self._has_bright_array

    def read_image_and_bytes(self, address: str) -> tuple[np.ndarray, bytes]:
        """Return an image, and the bytes that it was decoded from."""
        content, path = self.read_bytes(address), self.root / address
        if address.lower().endswith(ARRAY_SUFFIX):
            return decode_array(content, path, functools.partial(self.is_8bit_range, address)), content
        return decode_image(content, path), content

    def read_image(self, address: str) -> np.ndarray:
        return self.read_image_and_bytes(address)[0]

    def open(self, address: str) -> np.ndarray | TiledImage:
        """Return an image, or a lazy array that decodes only the window that is sliced from it."""
        return self.read_image(address)

    def read_sizes(self, addresses: list[str]) -> list[tuple[int, ...]]:
        """Return each (height, width), from the header if possible. A missing or truncated image raises UserError."""
        return [read_size(self.root / address) or self.read_image(address).shape[:2] for address in addresses]

    def read_thumbnail(self, address: str) -> np.ndarray:
        return make_thumbnail(self.read_image(address))


class LmdbStore(DirectoryStore):
    """BasicSR's layout: encoded images in an LMDB, listed in meta_info.txt."""

    @functools.cached_property
    def _meta_info(self) -> list[tuple[str, int, int]]:
        if not (self.root / META_INFO_FILE).is_file():
            raise self._make_corruption_error(f"no readable {META_INFO_FILE}")
        matches = [_META_LINE.fullmatch(line) for line in read_lines(self.root / META_INFO_FILE)]
        if not all(matches):
            raise self._make_corruption_error(f"a malformed line in {META_INFO_FILE}")
        return [(match[1], int(match[2]), int(match[3])) for match in matches if match]

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return [(unquote(key, errors="surrogateescape"), key) for key, _, _ in self._meta_info]

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator["lmdb.Transaction"]:
        try:
            with open_environment(self.root) as environment:
                # Reading past the end of a truncated file would kill the process with SIGBUS.
                used_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
                if (self.root / "data.mdb").stat().st_size < used_bytes:
                    raise self._make_corruption_error("a truncated data.mdb")
                with environment.begin() as transaction:
                    yield transaction
        except (OSError, lmdb.Error) as error:
            if "already open" in str(error):  # the package has no exception type for this
                raise UserError(f"{self.root} is already open in this process: close that lmdb handle first") from None
            raise self._make_corruption_error(f"an unreadable data.mdb ({error})") from None

    def read_bytes(self, address: str) -> bytes:
        with self._open_transaction() as transaction:
            content = transaction.get(address.encode())
        if content is None:
            raise self._make_corruption_error(f"no image '{address}'")
        return bytes(content)

    def read_image_and_bytes(self, address: str) -> tuple[np.ndarray, bytes]:
        content = self.read_bytes(address)
        try:
            return decode_image(content, address), content
        except UserError:
            raise self._make_corruption_error(f"a damaged image '{address}', or its {TILES_FILE} is missing") from None

    def read_sizes(self, addresses: list[str]) -> list[tuple[int, ...]]:
        with self._open_transaction() as transaction:
            keys = set(transaction.cursor().iternext(values=False))
        if missing := [address for address in addresses if address.encode() not in keys]:
            raise self._make_corruption_error(
                f"no image {format_truncated_list(missing)}, though {META_INFO_FILE} lists it"
            )
        size_by_key = {key: (height, width) for key, height, width in self._meta_info}
        return [size_by_key[address] for address in addresses]

    @functools.cached_property
    def _thumbnails(self) -> dict[str, np.ndarray]:
        if not (self.root / THUMBNAILS_FILE).is_file():
            return {}
        try:
            with np.load(self.root / THUMBNAILS_FILE) as stored:
                return dict(zip(stored["keys"].tolist(), stored["thumbnails"], strict=True))
        except Exception:  # zipfile and NumPy raise many exception types
            raise self._make_corruption_error(f"a damaged {THUMBNAILS_FILE}") from None

    def read_thumbnail(self, address: str) -> np.ndarray:
        return self._thumbnails[address] if address in self._thumbnails else super().read_thumbnail(address)

    def _make_corruption_error(self, problem: str) -> UserError:
        return UserError(f"{self.root} has {problem}: rebuild it with `adllie lmdb`")


class TiledLmdbStore(LmdbStore):
    """Each value locates an image's tiles in tiles.bin. Tiles are not stored in LMDB, which reads whole values."""

    @functools.cached_property
    def _tile_indexes(self) -> dict[bytes, bytes]:
        with self._open_transaction() as transaction:
            return {bytes(key): bytes(value) for key, value in transaction.cursor()}

    def open(self, address: str) -> TiledImage:
        return TiledImage(self._tile_indexes.get(address.encode()) or self.read_bytes(address), self.root / TILES_FILE)

    def read_image_and_bytes(self, address: str) -> tuple[np.ndarray, bytes]:
        return self.open(address)[:, :], b""

    def read_sizes(self, addresses: list[str]) -> list[tuple[int, ...]]:
        sizes = super().read_sizes(addresses)
        if self.open(self._meta_info[-1][0]).end_offset > (self.root / TILES_FILE).stat().st_size:
            raise self._make_corruption_error(f"a truncated {TILES_FILE}")
        return sizes


def is_database_path(path: Path) -> bool:
    return path.suffix.lower() == ".lmdb" or (path / "data.mdb").is_file()


def open_store(root: str | Path) -> DirectoryStore:
    path = Path(root).expanduser()
    is_database = is_database_path(path)
    if path.is_dir():
        is_incomplete = (path / PARTIAL_DIRECTORY).is_dir() and all(map(is_ignored_file, os.listdir(path)))
    else:
        is_incomplete = is_database and any(
            (directory / PARTIAL_DIRECTORY).is_dir() for directory in path.absolute().parents[:3]
        )
    if is_incomplete:
        raise UserError(f"the conversion to {path} has not finished: if it was interrupted, run `adllie lmdb` again")
    if not path.is_dir():
        remedy = "create it with `adllie lmdb`, or " if is_database else ""
        raise UserError(f"there is no directory {path.absolute()}: {remedy}correct the path")
    if (path / TILES_FILE).is_file() and is_database:
        return TiledLmdbStore(path)
    return LmdbStore(path) if is_database else DirectoryStore(path)
