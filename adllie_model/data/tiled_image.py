"""An image as a grid of compressed tiles, so that reading a crop decodes only the tiles that it overlaps.

Zstandard on the differences between rows is as small as PNG, and decodes nearly three times as fast.
"""

import io
import itertools
import zlib
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from adllie_arch.errors import UserError

_TILE_SIZE = 64
_FORMAT_VERSION = 1
# Format version, height, width, bytes per sample, tile size, the offset of each tile, and the end offset.
_INDEX_DTYPE = np.dtype("<i8")


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _encode_tile(tile: np.ndarray) -> bytes:
    content = bytes(imagecodecs.zstd_encode(np.diff(tile, axis=0, prepend=np.zeros_like(tile[:1])).tobytes(), 1))
    return _compute_checksum(content) + content


def encode_tiles(image: np.ndarray) -> list[bytes]:
    """Return the tiles, row by row."""
    corners = [
        (top, left) for top in range(0, image.shape[0], _TILE_SIZE) for left in range(0, image.shape[1], _TILE_SIZE)
    ]
    return [_encode_tile(image[top : top + _TILE_SIZE, left : left + _TILE_SIZE]) for top, left in corners]


def append_tiles(file: BinaryIO, tiles: list[bytes], shape: tuple[int, ...], itemsize: int) -> bytes:
    """Write an image's tiles, and return the index that locates them."""
    offsets = np.cumsum([file.tell(), *map(len, tiles)])
    file.writelines(tiles)
    return np.array([_FORMAT_VERSION, *shape[:2], itemsize, _TILE_SIZE, *offsets], _INDEX_DTYPE).tobytes()


class TiledImage:
    """A lazy (H, W, 3) array: `image[top:bottom, left:right]` decodes only the tiles that the window overlaps."""

    def __init__(self, index: bytes, path: Path) -> None:
        version, height, width, itemsize, self.tile_size, *self.offsets = np.frombuffer(index, _INDEX_DTYPE).tolist()
        if version != _FORMAT_VERSION:
            raise UserError(f"{path.parent} is damaged or from a newer adllie: rebuild it with `adllie lmdb`")
        self.path, self.shape, self.end_offset = path, (height, width, 3), self.offsets[-1]
        self.dtype, self.nbytes = np.dtype(f"<u{itemsize}"), height * width * 3 * itemsize

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        (top, bottom, _), (left, right, _) = window[0].indices(self.shape[0]), window[1].indices(self.shape[1])
        tile_size, column_count = self.tile_size, -(-self.shape[1] // self.tile_size)
        first_column, end_column = left // tile_size, -(-right // tile_size)
        bands = []
        with self.path.open("rb", buffering=0) as file:
            for row in range(top // tile_size, -(-bottom // tile_size)):
                offsets = self.offsets[row * column_count + first_column : row * column_count + end_column + 1]
                file.seek(offsets[0])
                band, height = (
                    io.BytesIO(file.read(offsets[-1] - offsets[0])),
                    min(tile_size, self.shape[0] - row * tile_size),
                )
                tiles = [
                    self._decode_tile(band.read(end - start), height) for start, end in itertools.pairwise(offsets)
                ]
                bands.append(np.hstack(tiles))
        return np.vstack(bands)[top % tile_size :, left % tile_size :][: bottom - top, : right - left]

    def _decode_tile(self, content: bytes, height: int) -> np.ndarray:
        if content[:4] != _compute_checksum(content[4:]):
            raise UserError(f"{self.path} is damaged: rebuild it with `adllie lmdb`")
        differences = np.frombuffer(imagecodecs.zstd_decode(content[4:]), self.dtype)
        return np.asarray(imagecodecs.delta_decode(differences.reshape(height, -1, 3), axis=0))
