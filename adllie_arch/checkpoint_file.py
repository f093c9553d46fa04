"""Reads a PyTorch or safetensors file, verifying its checksums and running none of its code."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from adllie_arch.errors import UserError
from adllie_arch.weights import resolve_weights_path

FORMAT = 1


class _ObjectStub:
    """Replaces a pickled class, such as `argparse.Namespace`, with a mapping that accepts its items and attributes."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _NumPyStub:
    """Replaces a pickled NumPy object, whose state is a tuple."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def verify_checksums(path: str | Path) -> None:
    """Raise UserError if a CRC-32 is wrong: `torch.load` does not check them. Only the ZIP format has any."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # Every CRC is 0 after `set_crc32_options(False)`.
                if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                    raise zipfile.BadZipFile(name)
    except Exception as error:  # a corrupt header can raise many unrelated exception types
        raise UserError(f"{path} is damaged (checksum mismatch): use another copy or an earlier file") from error


def _deserialize_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        header = file.read(9)
        if header[8:] == b"{":
            return safetensors.torch.load_file(path)
        # Training scripts save settings and scores beside the weights. Their classes are never imported or called.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if header.startswith(b"PK") else []
        stubs: list[Any] = [(_NumPyStub if name.startswith("numpy") else _ObjectStub, name) for name in names]
        file.seek(0)
        with torch.serialization.safe_globals(stubs):
            return dict(torch.load(file, map_location="cpu", weights_only=True))


def read_file(path: str | Path) -> dict[str, Any]:
    """Return the dictionary in a PyTorch or safetensors file. The format is detected from the content.

    `path` may also be a packaged model's name, or `hf:OWNER/REPO/FILE`.
    """
    path = resolve_weights_path(path)
    if not path.is_file():
        raise UserError(f"there is no file {path}: check the path")
    verify_checksums(path)
    try:
        content = _deserialize_file(path)
    except PermissionError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check its permissions") from error
    except Exception as error:  # a corrupt file can raise many unrelated exception types
        raise UserError(
            f"{path} is damaged or contains more than tensors and built-in types: use a state dict"
        ) from error
    metadata = content.get("adllie", {})
    field_types = {"format": int, "network": dict, "training_data": list, "imports": list}
    if not isinstance(metadata, dict) or not all(
        isinstance(metadata[name], field_type) for name, field_type in field_types.items() if name in metadata
    ):
        raise UserError(f"{path} has a malformed `adllie` entry: use the original file, or delete that entry")
    if metadata.get("format", FORMAT) > FORMAT:
        raise UserError(f"{path} was written by a newer adllie: upgrade it")
    return content
