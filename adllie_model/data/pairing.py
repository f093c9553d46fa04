"""Pairs low and high images by name, never by position: one missing file must not shift the rest."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.layouts import (
    ROLE_NAMES,
    StorePair,
    find_split_stores,
    get_sid_split,
    is_sid_layout,
    reject_unknown_roles,
    select_unpaired_split,
)
from adllie_model.data.storage import DirectoryStore, Entry, open_store
from adllie_model.data.text_lists import read_image_names
from adllie_model.data.tiled_image import TiledImage
from adllie_model.image_io.images import ARRAY_SUFFIX

ArrayOrTiledImage = np.ndarray | TiledImage

_ROLE_ALTERNATIVES = "|".join(ROLE_NAMES[0] + ROLE_NAMES[1])
_ROLE_PATTERN = re.compile(
    rf"(?<![^/])({_ROLE_ALTERNATIVES})(/|[-_ ](?=[^/]+$)|(?=\d[^/]*$))|[-_ ]({_ROLE_ALTERNATIVES})$"
)
_FLAT_GOPRO_PATTERN = re.compile(r"(gopr\d+_\d+_\d+)-")


class Pair(NamedTuple):
    name: str
    low: str  # addresses in the two stores
    high: str


@dataclass(frozen=True)
class PairedImages:
    """Two stores and their pairs. Unpaired images are paired with themselves: `low` is `high`."""

    low: DirectoryStore
    high: DirectoryStore
    pairs: list[Pair]
    scale: int = 1

    def shapes_match(self, low: tuple[int, ...], high: tuple[int, ...]) -> bool:
        """Compare two shapes. A super-resolution reference may have up to scale - 1 extra rows and columns."""
        return (high[0] // self.scale, high[1] // self.scale) == low[:2]

    def check_shapes(self, pair: Pair, low: tuple[int, ...], high: tuple[int, ...]) -> None:
        if not self.shapes_match(low, high):
            raise UserError(
                f"{self.low.root / pair.low} is {low[1]}x{low[0]} but {self.high.root / pair.high} is "
                f"{high[1]}x{high[0]}: the sizes of a pair must agree at scale {self.scale}"
            )

    def open(self, pair: Pair) -> tuple[ArrayOrTiledImage, ArrayOrTiledImage]:
        """Like `load`, but a tiled image is decoded only when it is sliced."""
        low = self.low.open(pair.low)
        high = low if self.low is self.high else self.high.open(pair.high)
        self.check_shapes(pair, low.shape, high.shape)
        return low, high if self.scale == 1 else high[: low.shape[0] * self.scale, : low.shape[1] * self.scale]

    def load(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.open(pair)
        low_array = low[:, :]
        return low_array, low_array if high is low else high[:, :]

    def list_reference_paths(self) -> set[str]:
        root = self.high.root.resolve()
        return {f"{root}/{pair.high}" for pair in self.pairs}


def _normalize_name(name: str) -> str:
    """Normalize letter case and Unicode composition, which change when files are copied between systems."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_without_role(name: str) -> str:
    """Normalize and remove role names, so that low00690 equals normal00690, and clip/blur/01 equals clip/01."""
    return _FLAT_GOPRO_PATTERN.sub(r"\1/", _ROLE_PATTERN.sub("", _normalize_name(name)))


def _index_entries(store: DirectoryStore, get_key: Callable[[str], str]) -> dict[str, Entry]:
    index: dict[str, Entry] = {}
    for name, address in store.list_entries():
        if (key := get_key(name)) in index:
            raise UserError(f"{store.root} has both {index[key][1]} and {address}: remove or rename one")
        index[key] = name, address
    return index


def _filter_by_meta_info(meta_info_file: Path, highs: dict[str, Entry]) -> dict[str, Entry]:
    """Keep the images that a BasicSR list file names at the start of its lines."""
    if not meta_info_file.is_file():
        raise UserError(f"there is no file {meta_info_file}: correct meta_info_file")
    listed_names = set(map(_normalize_name, read_image_names(meta_info_file)))
    selected = {key: entry for key, entry in highs.items() if _normalize_name(entry[0]) in listed_names}
    if len(selected) < len(listed_names) or not selected:
        missing_names = sorted(listed_names - {_normalize_name(name) for name, _ in selected.values()})
        raise UserError(
            f"{meta_info_file} lists {format_truncated_list(missing_names) or 'nothing'}: list only images that exist"
        )
    return selected


def _match_sid_exposures(low: DirectoryStore, high: DirectoryStore, split: str | None) -> StorePair:
    """Select a split of SID, and pair each short exposure with the first long exposure of its scene."""
    splits = {get_sid_split(name) for name, _ in low.list_entries()}
    splits = {"train" if split == "train" else "test"} if split and len(splits) > 1 else splits
    lows, highs = (
        [entry for entry in store.list_entries() if get_sid_split(entry[0]) in splits] for store in (low, high)
    )
    if low is high:
        return StorePair(*[low.make_subset(lows)] * 2)
    if highs and highs[0][1].lower().endswith(ARRAY_SUFFIX):
        first_exposures = {name.split("/")[-2]: (name, address) for name, address in reversed(highs)}
        scenes = {name: name.split("/")[-2] for name, _ in lows}
        highs = [(name, first_exposures[scene][1]) for name, scene in scenes.items() if scene in first_exposures]
        highs += [first_exposures[scene] for scene in first_exposures.keys() - scenes.values()]
    return StorePair(low.make_subset(lows), high.make_subset(highs))


def match_pairs(
    sides: StorePair, split: str | None = None, template: str = "{}", meta_info_file: str | None = None, scale: int = 1
) -> PairedImages:
    """Pair by relative path without the suffix. `template` maps a reference's name to its input's name."""
    low, high = sides
    for store, other in ((low, high), (high, low)):
        if not store.list_entries() and other.list_entries() and store.root == other.root:
            missing_role = "references (high or normal)" if store is high else "inputs (low or low_blur_noise)"
            raise UserError(
                f"{other.root / other.list_entries()[0][1]} has no directory of {missing_role} to pair with: restore it"
            )
        if not store.list_entries():
            raise UserError(f"{store.root} holds no images: correct the path")
    if is_sid_layout(high) and all("/" in name for name, _ in low.list_entries()):
        low, high = _match_sid_exposures(low, high, split)

    def to_low_name(name: str) -> str:
        directory, slash, stem = name.rpartition("/")
        return directory + slash + template.replace("{}", stem)

    def count_unmatched(get_key: Callable[[str], str]) -> int:
        low_keys = {get_key(name) for name, _ in low.list_entries()}
        return len(low_keys ^ {get_key(to_low_name(name)) for name, _ in high.list_entries()})

    unmatched_count = count_unmatched(_normalize_name)
    ignores_roles = unmatched_count and count_unmatched(normalize_without_role) < unmatched_count
    get_key = normalize_without_role if ignores_roles else _normalize_name
    lows, highs = _index_entries(low, get_key), _index_entries(high, lambda name: get_key(to_low_name(name)))
    if meta_info_file:
        highs = _filter_by_meta_info(Path(meta_info_file).expanduser(), highs)
        lows = {key: entry for key, entry in lows.items() if key in highs}
    for store, entries, other, other_entries in ((low, lows, high, highs), (high, highs, low, lows)):
        if unmatched := sorted(address for key, (_, address) in entries.items() if key not in other_entries):
            location = "" if store.root == other.root else f" in {other.root}"
            raise UserError(
                f"{format_truncated_list(unmatched)} in {store.root} has no partner{location}: add or remove it"
            )
    pairs = [Pair(*entry, highs[key][1]) for key, entry in lows.items()]
    return PairedImages(low, high, sorted(pairs, key=lambda pair: _normalize_name(pair.name)), scale)


def find_split(
    low_root: str | Path | None,
    high_root: str | Path | None,
    split: str | None,
    template: str = "{}",
    meta_info_file: str | None = None,
    scale: int = 1,
) -> PairedImages:
    """Pair two roots, either of which may be absent. From the root of a whole data set, use `split`."""
    stores = [open_store(root) for root in (low_root, high_root) if root]
    low, high = stores[0], stores[-1]
    found = find_split_stores(high, split)
    if low.root.resolve() != high.root.resolve():
        sides = StorePair(low, found.high if found else high)
    elif len(stores) == 1:
        sides = StorePair(*[found[1 if high_root else 0] if found else select_unpaired_split(high, split)] * 2)
    else:
        if not found:
            reject_unknown_roles(high)
        sides = found or StorePair(high, high)
    return match_pairs(sides, split, template, meta_info_file, scale)


def find_pairs(low_root: str | Path, high_root: str | Path, template: str = "{}") -> PairedImages:
    """Pair two directories or databases. If `high_root` is a whole data set, use its test references."""
    return find_split(low_root, high_root, None, template)
