"""The image type of the public API."""

import os
import warnings
from pathlib import Path

from adllie_model.image_io.decoded_image import DecodedImage, add_path_to_errors
from adllie_model.image_io.formats import decode_file, write_photo


class Photo(DecodedImage):
    """An upright image with the metadata of its file. `np.asarray(photo)` returns the pixels."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write atomically in the format that the suffix selects, with all metadata that the format supports."""
        write_photo(Path(path).expanduser(), self)


def read_photo(path: Path) -> Photo:
    """Read an image file. The pixels are upright, and keep the file's color space and bit depth."""
    with add_path_to_errors(path), path.open("rb") as file:
        image = decode_file(file, path.suffix)
    if image.ignored:
        warnings.warn(f"{path}: ignored its {', '.join(image.ignored)}; keep the original", stacklevel=2)
    return Photo(**vars(image.replace_fields(suffix=path.suffix.lower())))
