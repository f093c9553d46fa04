"""The dataset types of Restormer's and Retinexformer's option files, as adapters over PDSPairedDataset."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.data.pairing import Pair, PairedImages
from adllie_model.data.storage import DirectoryStore, open_store
from adllie_model.data.text_lists import read_lines
from adllie_model.image_io.images import ARRAY_SUFFIX
from adllie_model.options import Count, validate_value

_IGNORED_KEYS = ("N_frames", "cache_data", "cache_keys", "padding", "random_reverse", "border_mode", "color")


class Dataset_PairedImage(PDSPairedDataset):
    def translate_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.pop("geometric_augs", False):
            options.update(use_hflip=True, use_rot=True)
        if options.get("gt_size"):  # the forks define it as the input's crop size
            options["gt_size"] *= options.get("scale", 1)
        return {key: value for key, value in options.items() if key not in _IGNORED_KEYS}


class ResizedArrayStore(DirectoryStore):
    """Scenes of BGR .npy frames in [0, 255], resized on reading."""

    def __init__(self, root: str | None, size: tuple[int, int]) -> None:
        super().__init__(open_store(str(root)).root)
        self.size = size

    def is_8bit_range(self, address: str) -> bool:
        return True  # the dataset type defines the range

    def group_by_scene(self) -> dict[str, list[str]]:
        scenes: dict[str, list[str]] = {}
        for _, address in sorted(self.list_entries()):
            if address.lower().endswith(ARRAY_SUFFIX):
                scenes.setdefault(address.rpartition("/")[0], []).append(address)
        return scenes

    def read_image(self, address: str) -> np.ndarray:
        return cv2.resize(super().read_image(address), self.size)

    def read_sizes(self, addresses: list[str]) -> list[tuple[int, ...]]:
        return [self.size[::-1] for _ in super().read_sizes(addresses)]


class _SceneDataset(PDSPairedDataset):
    """Uncropped frames, in scenes that each belong to the training or the test split."""

    def translate_options(self, options: dict[str, Any]) -> dict[str, Any]:
        for root in ("dataroot_lq", "dataroot_gt"):
            validate_value(str, options.get(root), f"the dataset's {root}")
        self.size = validate_value(tuple[Count, Count], options.pop("train_size", None), "the dataset's train_size")
        options.update(use_hflip=options.pop("use_flip", False), use_vflip=options.pop("use_rot", False), gt_size=None)
        return {key: value for key, value in options.items() if key not in (*_IGNORED_KEYS, "testing_dir")}

    def is_test_scene(self, scene: str) -> bool:
        raise NotImplementedError

    def select_references(self, frames: list[str], scene_references: list[str]) -> list[str]:
        """Return each frame's reference, given the references of its scene."""
        return scene_references[:1] * len(frames)

    def find_images(self) -> PairedImages:
        low, high = (
            ResizedArrayStore(self.options.dataroot_lq, self.size),
            ResizedArrayStore(self.options.dataroot_gt, self.size),
        )
        references_by_scene, pairs = high.group_by_scene(), []
        for scene, frames in low.group_by_scene().items():
            if self.is_test_scene(scene) != (self.options.split == "train"):
                references = self.select_references(frames, references_by_scene.get(scene, []))
                if len(references) != len(frames):
                    raise UserError(f"{low.root / scene} does not pair with {high.root / scene}: add or remove frames")
                pairs += [Pair(frame[:-4], frame, other) for frame, other in zip(frames, references, strict=True)]
        if not pairs:
            raise UserError(f"{low.root} has no .npy scenes of the {self.options.phase} split: correct dataroot_lq")
        return PairedImages(low, high, pairs)


class Dataset_SIDImage(_SceneDataset):
    def is_test_scene(self, scene: str) -> bool:
        return scene.startswith("1")


class Dataset_SMIDImage(_SceneDataset):
    def is_test_scene(self, scene: str) -> bool:
        list_path = Path(str(self.options.dataroot_gt)).expanduser().parent / "test_list.txt"
        if not list_path.is_file():
            raise UserError(f"there is no file {list_path}: put SMID's list of test scenes there")
        return scene in " ".join(read_lines(list_path)).split()

    def select_references(self, frames: list[str], scene_references: list[str]) -> list[str]:
        return super().select_references(
            frames, [high for high in scene_references if ".ARW" not in high and "half" not in high]
        )


class Dataset_SDSDImage(_SceneDataset):
    def translate_options(self, options: dict[str, Any]) -> dict[str, Any]:
        testing_dir = validate_value(str, options.get("testing_dir"), "the dataset's testing_dir")
        self.test_scenes = testing_dir.replace(",", " ").split()
        return super().translate_options(options)

    def is_test_scene(self, scene: str) -> bool:
        return scene in self.test_scenes or scene.partition("_2")[0] in self.test_scenes

    def select_references(self, frames: list[str], scene_references: list[str]) -> list[str]:
        return scene_references


FORK_DATASETS = {
    dataset.__name__: dataset
    for dataset in (Dataset_PairedImage, Dataset_SIDImage, Dataset_SMIDImage, Dataset_SDSDImage)
}
