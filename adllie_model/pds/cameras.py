"""Color matrices of real cameras."""

from collections.abc import Sequence

import numpy as np

from adllie_arch.errors import UserError, suggest_alternative

# XYZ to camera RGB, row by row, from dcraw's table. The scale does not matter.
CAMERAS = {
    "Canon EOS 5D": (6347, -479, -972, -8297, 15954, 2480, -1968, 2131, 7649),
    "Nikon D700": (8139, -2171, -663, -8747, 16541, 2295, -1925, 2008, 8093),
    "Sony A7": (5271, -712, -347, -6153, 13653, 2763, -1601, 2366, 7242),
}
SRGB_TO_XYZ = np.array(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]]
)

Camera = str | Sequence[float] | Sequence[Sequence[float]]


def srgb_to_camera(camera: Camera) -> np.ndarray:
    """Return the 3 x 3 matrix from linear sRGB to a camera, given by name or by its XYZ-to-camera matrix."""
    if isinstance(camera, str):
        matrix_by_name = {name.casefold(): matrix for name, matrix in CAMERAS.items()}
        if camera.casefold() not in matrix_by_name:
            raise UserError(
                f"there is no camera '{camera}': give its nine numbers, or {suggest_alternative(camera, CAMERAS)}"
            )
        camera = matrix_by_name[camera.casefold()]
    numbers = np.array([number for row in camera for number in np.ravel(row)])
    if numbers.size != 9 or not np.isfinite(numbers).all():
        raise UserError(f"the camera {camera} is not nine numbers: give its XYZ-to-camera matrix row by row")
    matrix = numbers.reshape(3, 3) @ SRGB_TO_XYZ
    row_sums = matrix.sum(1, keepdims=True)
    if (row_sums <= 0).any() or np.linalg.cond(matrix / row_sums) > 1e3:
        raise UserError(
            f"the camera {camera} is singular or maps white to a non-positive value: check its XYZ-to-camera matrix"
        )
    return matrix / row_sums  # maps white to white
