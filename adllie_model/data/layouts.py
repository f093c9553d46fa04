"""Detects the data sets, splits, inputs and references under a root from its directory names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.storage import DATABASE_NAMES, DirectoryStore, Entry, open_store

# Input names, then reference names. Among siblings, such as LOL-Blur's five variants, the first listed is used.
ROLE_NAMES = (
    ("low_blur_noise", "low", "input", "lq", "blur", "short_sid2", "input_crops", "dark"),
    ("high_sharp_scaled", "high", "normal", "target", "gt", "sharp", "long_sid2", "target_crops", "bright"),
)
SPLIT_BY_NAME = {
    **dict.fromkeys(("train", "our485", "training", "training data"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "eval15", "eval", "testing"), "test"),
}
_FALLBACK_SPLITS = {"val": "test", "test": "val"}
# SID's arrays, or outputs that are named after them.
_SID_PATTERN = re.compile(r"(.*/)?[012]\d{4}/([^/]+\.npy|\d{5}_\d+_\d[^/]*s(\.\w+)?)", re.IGNORECASE)

_PathParts = tuple[str, ...]
T = TypeVar("T")


class StorePair(NamedTuple):
    """The inputs and the references of one split. Either store may be empty."""

    low: DirectoryStore
    high: DirectoryStore


Splits = dict[str, StorePair]  # the key is "" if the data set has no splits


def is_sid_layout(store: DirectoryStore) -> bool:
    return bool(store.list_entries()) and all(_SID_PATTERN.fullmatch(address) for _, address in store.list_entries())


def get_sid_split(name: str) -> str:
    """Scenes that start with 2 were the original validation split; published methods train on them."""
    return "test" if name.split("/")[-2].startswith("1") else "train"


def _find_role_directories(directories: set[_PathParts]) -> dict[_PathParts, int]:
    """Return the directories that have a role name, with 0 for inputs and 1 for references."""
    children: dict[_PathParts, dict[str, str]] = defaultdict(dict)
    for directory in directories:
        for depth, name in enumerate(directory):
            children[directory[:depth]][name.casefold()] = name
    paired: dict[_PathParts, int] = {}
    unpaired: dict[_PathParts, int] = {}
    for parent, names in children.items():
        found = [next((names[role] for role in roles if role in names), None) for roles in ROLE_NAMES]
        (paired if all(found) else unpaired).update({(*parent, name): side for side, name in enumerate(found) if name})

    def is_in_split(path: _PathParts) -> bool:
        return any(part.casefold() in SPLIT_BY_NAME for part in path)

    # An unpaired role directory is kept, and reported later, only in a location where a pair is expected.
    has_no_splits = bool(paired) and not any(map(is_in_split, paired))
    return paired | {path: side for path, side in unpaired.items() if has_no_splits or is_in_split(path)}


def _classify_directory(directory: _PathParts, roles: dict[_PathParts, int]) -> tuple[str, str, int, _PathParts] | None:
    """Return the data set, split and side of a directory's images, and the path parts that remain in their names."""
    role = next((depth for depth in range(len(directory), 0, -1) if directory[:depth] in roles), None)
    if role is None:
        return None
    parts = directory[: role - 1] + directory[role:]
    split_depth = max((depth for depth, part in enumerate(parts) if part.casefold() in SPLIT_BY_NAME), default=None)
    if split_depth is None:
        return "", "", roles[directory[:role]], parts
    dataset_parts = [part for part in parts[:split_depth] if part.casefold() not in SPLIT_BY_NAME]
    return (
        "/".join(dataset_parts),
        SPLIT_BY_NAME[parts[split_depth].casefold()],
        roles[directory[:role]],
        parts[split_depth + 1 :],
    )


def _exclude_other_benchmarks(entries: list[Entry]) -> list[Entry]:
    """The deblurring repacks keep test/GoPro beside test/HIDE and others, which GoPro scores exclude."""
    return [
        (name[len("gopro/") :], address) for name, address in entries if name.lower().startswith("gopro/gopr0")
    ] or entries


def _open_converted_splits(store: DirectoryStore) -> Splits:
    """Open the databases that `adllie lmdb` wrote."""
    splits = {}
    for split in ("", "train", "val", "test"):
        paths = [store.root / split / name for name in DATABASE_NAMES]
        if any(path.is_dir() for path in paths):
            splits[split] = StorePair(
                *(open_store(path) if path.is_dir() else DirectoryStore(path).make_subset([]) for path in paths)
            )
    return splits


def find_datasets(store: DirectoryStore) -> dict[str, Splits]:
    """Return the data sets under a root, or an empty dict for a plain directory of images or a database.

    Directories above a split identify the data set (LOL-v2). Those below it are part of image names (cameras, clips).
    """
    if type(store) is not DirectoryStore:
        return {}
    entries_by_directory: dict[_PathParts, list[Entry]] = defaultdict(list)
    for name, address in store.list_entries():
        *directory, stem = name.split("/")
        entries_by_directory[tuple(directory)].append((stem, address))
    roles, is_sid = _find_role_directories(set(entries_by_directory)), is_sid_layout(store)
    found: dict[tuple[str, str], tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for path, files in entries_by_directory.items():
        if classification := _classify_directory(path, roles):
            label, split, side, parts = classification
            if is_sid and not split:
                split, parts = get_sid_split(files[0][1]), parts[-1:]
            found[label, split][side].extend(("/".join((*parts, stem)), address) for stem, address in files)
    datasets: dict[str, Splits] = defaultdict(dict)
    for (label, split), sides in sorted(found.items()):
        datasets[label][split] = StorePair(
            *(store.make_subset(_exclude_other_benchmarks(entries)) for entries in sides)
        )
    if any(highs or split == "train" for (_, split), (_, highs) in found.items()):
        return dict(datasets)
    splits = _open_converted_splits(store)  # used unless their source images are under the root too
    stored_count = sum(len(side.list_entries()) for sides in splits.values() for side in sides)
    return {"": splits} if stored_count > len(store.list_entries()) else {}


def _get_split(name: str) -> str | None:
    return next((SPLIT_BY_NAME[part] for part in name.casefold().split("/")[-2::-1] if part in SPLIT_BY_NAME), None)


def reject_unknown_roles(store: DirectoryStore) -> None:
    """Raise UserError for a paired layout with unknown directory names, instead of reading it as unpaired images."""
    names_by_directory = defaultdict(set)
    for directory, _, rest in (name.partition("/") for name, _ in store.list_entries()):
        if rest and not directory[-1].isdigit():  # clips have equal frame names without being pairs
            names_by_directory[directory].add(rest)
    has_mirrored_directories = (
        len(names_by_directory) == 2 and len(set(map(frozenset, names_by_directory.values()))) == 1
    )
    if has_mirrored_directories or any(_get_split(name) == "train" for name, _ in store.list_entries()):
        cause = f"{store.root} looks like a paired set, but has no known pair of directories such as low and high"
        raise UserError(f"{cause}: pass those two directories instead")


def select_unpaired_split(store: DirectoryStore, split: str | None) -> DirectoryStore:
    """Return only the images of `split` if the tree has directories for training and another split."""
    splits = defaultdict(list)
    for entry in store.list_entries():
        splits[_get_split(entry[0])].append(entry)
    return store.make_subset(_select_split(splits, split, store)) if "train" in splits and len(splits) > 1 else store


def _select_split(splits: Mapping[Any, T], split: str | None, store: DirectoryStore) -> T:
    split = split or "test"
    for key in (split, _FALLBACK_SPLITS.get(split, ""), ""):
        if key in splits:
            return splits[key]
    remedy = "use a data set that has one" + ("" if split == "train" else ", or set hold_out")
    raise UserError(f"{store.root} has no {split} split: {remedy}")


def find_split_stores(store: DirectoryStore, split: str | None) -> StorePair | None:
    """Return one split of the data set under a root (the test split for None), or None if no layout matches."""
    if not (datasets := find_datasets(store)):
        return None
    if len(datasets) > 1:
        labels = format_truncated_list(label or "." for label in datasets)
        raise UserError(f"{store.root} contains several data sets, {labels}: use one of them as the root")
    return _select_split(next(iter(datasets.values())), split, store)
