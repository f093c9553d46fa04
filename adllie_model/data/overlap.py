"""Finds an image that two data sets share, without decoding a whole training set."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from adllie_arch.errors import UserError
from adllie_model.data.pairing import normalize_without_role
from adllie_model.data.storage import DirectoryStore, Entry, LmdbStore

_SAMPLE_BYTES = 4096


class ImageList(NamedTuple):
    store: DirectoryStore
    entries: list[Entry]


def _get_file_sizes(images: ImageList) -> dict[str, int]:
    if isinstance(images.store, LmdbStore):
        return {}
    return {address: (images.store.root / address).stat().st_size for _, address in images.entries}


def _sample_file(images: ImageList, address: str, size: int) -> Hashable:
    """Return a key that copies of a file share. The size alone is equal for all uncompressed images of a set."""
    with (images.store.root / address).open("rb") as file:
        file.seek(size // 2)
        return size, hash(file.read(_SAMPLE_BYTES))


def _list_copies(images: ImageList, others: ImageList) -> list[tuple[str, str]]:
    """Return the address pairs of files that are probably links to, or copies of, each other."""
    sizes, other_sizes = _get_file_sizes(images), _get_file_sizes(others)
    shared_sizes = set(sizes.values()) & set(other_sizes.values())
    addresses = {_sample_file(images, key, size): key for key, size in sizes.items() if size in shared_sizes}
    samples = ((_sample_file(others, key, size), key) for key, size in other_sizes.items() if size in shared_sizes)
    return [(addresses[sample], other_address) for sample, other_address in samples if sample in addresses]


def _list_name_matches(images: ImageList, others: ImageList) -> list[tuple[str, str]]:
    """Return the address pairs where one name ends with the other, as in a conversion or a subdirectory."""
    others_by_stem = defaultdict(list)
    for name, address in others.entries:
        other_name = "/" + normalize_without_role(name)
        others_by_stem[other_name.rpartition("/")[2]].append((other_name, address))
    names = (("/" + normalize_without_role(name), address) for name, address in images.entries)
    return [
        (address, other_address)
        for name, address in names
        for other_name, other_address in others_by_stem[name.rpartition("/")[2]]
        if name.endswith(other_name) or other_name.endswith(name)
    ]


def find_shared_image(images: ImageList, others: ImageList) -> str | None:
    """Return the address of one of `images` that has the pixels of one of `others`, or None.

    Only images with the same file content or the same name are compared.
    """

    @functools.cache
    def compute_digest(store: DirectoryStore, address: str) -> bytes:
        return hashlib.sha256(store.read_image(address).tobytes()).digest()

    for list_candidates in (_list_copies, _list_name_matches):
        for address, other_address in list_candidates(images, others):
            with contextlib.suppress(UserError):  # the dataset reports an unreadable image
                if compute_digest(images.store, address) == compute_digest(others.store, other_address):
                    return address
    return None
