"""Records which pairs a checkpoint was trained on, so that a later `hold_out` can be checked against them."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from adllie_arch.checkpoint_file import read_file
from adllie_model.data.pairing import Pair, PairedImages, normalize_without_role

DataRecord = dict[str, Any]
_SAMPLE_COUNT = 8  # the references that identify a data set, as names such as 1.png occur in many


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _hash_name(pair: Pair) -> str:
    return _compute_digest(normalize_without_role(pair.name).encode(errors="surrogateescape"))


def _hash_reference(images: PairedImages, pair: Pair) -> str:
    return _compute_digest(images.high.read_thumbnail(pair.high).tobytes())


def build_data_record(images: PairedImages) -> DataRecord:
    """Return digests of every pair's name and of a few references. They do not depend on the root or the storage."""
    pairs = {_hash_name(pair): pair for pair in images.pairs}
    names = sorted(pairs)
    references = {name: _hash_reference(images, pairs[name]) for name in names[:_SAMPLE_COUNT]}
    return {"names": " ".join(names), "references": references}


def read_data_records(paths: Iterable[str | Path]) -> list[DataRecord]:
    """Return the records in these checkpoint files."""
    return [record for path in paths for record in read_file(path).get("adllie", {}).get("training_data", [])]


def find_trained_names(
    records: Iterable[Mapping[str, Any]], images: PairedImages, held_out_names: frozenset[str]
) -> list[str]:
    """Return the `held_out_names` that `records` list as trained on. `images` is the whole split that they are from."""
    pairs = {_hash_name(pair): pair for pair in images.pairs}
    trained_names: set[str] = set()
    for record in records:
        references = record["references"].items()
        if any(name in pairs and _hash_reference(images, pairs[name]) == digest for name, digest in references):
            trained_names.update(record["names"].split())
    return sorted(pair.name for name, pair in pairs.items() if name in trained_names and pair.name in held_out_names)
