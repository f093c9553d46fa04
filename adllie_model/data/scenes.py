"""Groups images by scene. Data sets repeat scenes, so a split by image would reward memorization."""

import hashlib
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from adllie_arch.errors import UserError
from adllie_model.data.pairing import Pair, PairedImages, normalize_without_role
from adllie_model.data.storage import THREAD_COUNT
from adllie_model.runtime.progress import track_progress

_SAME_SCENE_CORRELATION = 0.95  # the minimum for two thumbnails of one scene
_BLOCK_SIZE = 256  # thumbnails compared at once; this bounds the memory in use
_CLIP_PATTERN = re.compile(r"(.*\d)/[^/]+")  # a numbered directory; a camera's or a category's is not a clip

# A run builds each dataset twice, and a directory's thumbnails require decoding its images.
_scene_cache: dict[tuple[Path, tuple[Pair, ...]], tuple[int, list[frozenset[str]]]] = {}  # the limit, and the scenes


def _group_by_clip(pairs: list[Pair]) -> dict[str, list[int]]:
    """Return the pair indices of each clip. A single photo is a clip of one frame."""
    clips = defaultdict(list)
    for index, pair in enumerate(pairs):
        key = normalize_without_role(pair.name)
        clips[clip[1] if (clip := _CLIP_PATTERN.fullmatch(key)) else key].append(index)
    return clips


def _standardize(thumbnails: list[np.ndarray]) -> np.ndarray:
    rows = np.array(thumbnails, np.float32).reshape(len(thumbnails), -1)
    rows -= rows.mean(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-3)  # a constant image correlates with nothing
    return rows


def _find_similar(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that show the same scene as one of `others`."""
    is_similar = np.zeros(len(rows), bool)
    for start in range(0, len(others), _BLOCK_SIZE):
        is_similar |= (rows @ others[start : start + _BLOCK_SIZE].T > _SAME_SCENE_CORRELATION).any(1)
    return is_similar


def find_training_overlap(
    pairs: list[Pair], thumbnails: list[np.ndarray], training_thumbnails: list[np.ndarray]
) -> dict[str, bool]:
    """Return, for each clip or photo of a test split, whether a training image shows its scene."""
    is_similar = _find_similar(_standardize(thumbnails), _standardize(training_thumbnails))
    return {clip: bool(is_similar[frames].any()) for clip, frames in _group_by_clip(pairs).items()}


def _find_scenes(images: PairedImages, limit: int) -> list[frozenset[str]]:
    clips = _group_by_clip(images.pairs)
    order = sorted(clips, key=lambda clip: hashlib.sha256(clip.encode(errors="surrogateescape")).digest())
    end_frames = [(rank, frame) for rank, clip in enumerate(order) for frame in {clips[clip][0], clips[clip][-1]}]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        thumbnails = pool.map(images.high.read_thumbnail, [images.pairs[frame].high for _, frame in end_frames])
        rows = _standardize(list(track_progress(thumbnails, "Finding scenes", len(end_frames))))
    clip_ranks, is_selected = np.array([rank for rank, _ in end_frames]), np.zeros(len(end_frames), bool)
    scenes: list[frozenset[str]] = []
    while len(scenes) < limit and not is_selected.all():
        was_selected, frontier = is_selected.copy(), clip_ranks == clip_ranks[is_selected.argmin()]
        while frontier.any():  # a scene is a connected component of similar clips
            is_selected |= frontier
            frontier = np.isin(clip_ranks, clip_ranks[_find_similar(rows, rows[frontier])]) & ~is_selected
        ranks = set(clip_ranks[is_selected & ~was_selected])
        scenes.append(frozenset(images.pairs[frame].name for rank in ranks for frame in clips[order[rank]]))
    return scenes


def list_scenes(images: PairedImages, limit: int) -> list[frozenset[str]]:
    """Return the pair names of each of the first `limit` scenes, in a deterministic pseudorandom order."""
    key = images.high.root.resolve(), tuple(images.pairs)
    if key not in _scene_cache or _scene_cache[key][0] < limit:
        _scene_cache[key] = limit, _find_scenes(images, limit)
    return _scene_cache[key][1][:limit]


def select_held_out_names(images: PairedImages, scene_count: int) -> frozenset[str]:
    """Return the pair names of `scene_count` scenes. The choice is deterministic; more scenes give a superset."""
    if not scene_count:
        return frozenset()
    if len(scenes := list_scenes(images, scene_count + 1)) <= scene_count:
        raise UserError(f"hold_out is {scene_count} but {images.high.root} has only {len(scenes)} scenes: reduce it")
    return frozenset().union(*scenes[:scene_count])
