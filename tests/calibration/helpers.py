"""Synthetic exposures with Poisson shot noise and Gaussian read noise."""

import numpy as np
from scipy import ndimage

from adllie.calibration.calibration import calibrate_camera
from adllie.calibration.inputs import CalibrationSettings, list_input_paths, read_input_files
from tests.image_io.dng import write_dng

SHOT, READ = 4e-4, 8e-4
BLACK_LEVEL, WHITE_LEVEL = 512, 16383


def make_scene(size=384, seed=0, texture=0.0):
    """Return levels from 2e-4 to 0.6: flat patches of 48 x 48 pixels, times fine texture of the given contrast."""
    rng, count = np.random.default_rng(seed), -(-size // 48)
    patches = rng.permutation(np.geomspace(2e-4, 0.6, count**2)).reshape(count, count)
    grain = ndimage.gaussian_filter(rng.standard_normal((size, size)), 1.5)
    return np.kron(patches, np.ones((48, 48)))[:size, :size] * np.exp(texture * grain / grain.std())


def expose_scene(scene, seed, shot=SHOT, read=READ):
    rng = np.random.default_rng([1, seed])
    return shot * rng.poisson(scene / shot) + rng.normal(0, read, scene.shape)


def write_frame(path, levels, black_level=BLACK_LEVEL, **tags):
    return write_dng(path, black_level + levels * (WHITE_LEVEL - black_level), black_level=black_level, **tags)


def write_burst(directory, scenes, seed=0, shot=SHOT, read=READ, **tags):
    """Write one exposure of each scene, as 0.dng, 1.dng and so on."""
    for index, scene in enumerate(scenes):
        write_frame(directory / f"{index}.dng", expose_scene(scene, 100 * seed + index, shot, read), **tags)
    return directory


def calibrate_paths(*paths, notices=None, **options):
    """Return the profile, and append each notice to `notices`."""
    settings, notify = CalibrationSettings(**options), ([] if notices is None else notices).append
    return calibrate_camera(read_input_files(list_input_paths(paths), settings, notify), settings, notify).profile
