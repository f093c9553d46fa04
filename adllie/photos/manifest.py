"""Records which input and settings produced each output file.

Each output directory has an append-only manifest. A line is one SHA-256 of the input's content, the settings and the
output's content, so it reveals no name, and stays valid if files are moved. It is appended before the output is
renamed into place: an interrupted or concurrent run can add a line that matches no file, but cannot lose one.
"""

import contextlib
import hashlib
import json
from pathlib import Path

MANIFEST_NAME = ".adllie-manifest"
_CHUNK_BYTES = 2**20


def compute_digest(*values: object) -> str:
    """Return the SHA-256 of JSON-serializable `values`; other objects contribute their `repr`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, or None if it cannot be read."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
            return digest.hexdigest()
    return None


def record_output(path: Path, content: bytes | Path, input_digest: str | None, settings_digest: str) -> None:
    """`content` is the output's bytes, or the temporary file that holds them."""
    output_digest = compute_file_digest(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
    entry = compute_digest(input_digest, settings_digest, output_digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(MANIFEST_NAME).open("ab", buffering=0) as file:
        file.write(f"\n{entry}".encode())  # the newline comes first, to terminate a truncated line


class ManifestReader:
    """Reads each directory's manifest once."""

    def __init__(self) -> None:
        self.entries_by_directory: dict[Path, set[bytes]] = {}

    def is_recorded(self, path: Path, input_digest: str | None, settings_digest: str) -> bool:
        """Return True if this input and these settings produced the current content of `path`."""
        if path.parent not in self.entries_by_directory:
            manifest_path = path.with_name(MANIFEST_NAME)
            content = manifest_path.read_bytes() if manifest_path.is_file() else b""
            self.entries_by_directory[path.parent] = set(content.split())
        entry = compute_digest(input_digest, settings_digest, compute_file_digest(path))
        return entry.encode() in self.entries_by_directory[path.parent]
