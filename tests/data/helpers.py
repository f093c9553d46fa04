import zlib

import cv2
import numpy as np
import torch

from adllie.cli import main


def make_scene_image(scene, size=(32, 48)):
    """Return a smooth image that is uncorrelated with the image of any other `scene`."""
    coarse = np.random.default_rng(zlib.crc32(str(scene).encode())).integers(60, 240, (6, 8, 1), np.uint8)
    return cv2.resize(coarse - np.uint8([0, 20, 40]), size[::-1])


def run_lmdb_command(*arguments):
    main(["lmdb", *map(str, arguments)])


def are_samples_equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in ("lq", "gt", "draws"))
