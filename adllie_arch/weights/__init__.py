"""The packaged models, and the names that stand for a weights file: packaged, published or `hf:OWNER/REPO/FILE`."""

import functools
import os
import re
from http.client import HTTPException
from pathlib import Path

from adllie_arch.errors import UserError, summarize_error
from adllie_arch.weights.published import PACKAGED_MODELS, PUBLISHED_WEIGHTS

MODEL_NAMES = tuple(PACKAGED_MODELS)
_HUB_PREFIX = "hf:"
_HUB_PATTERN = re.compile(r"hf:(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?/(?P<filename>[^/].*)")


def get_packaged_path(name: str = "default") -> Path:
    """Return the file of one of `MODEL_NAMES`."""
    return Path(__file__).with_name(f"{name}.pth")


@functools.cache  # a run reads its weights several times, and each call would query the hub
def _download_hub_file(name: str) -> Path:
    match = _HUB_PATTERN.fullmatch(name)
    if match is None or ".." in match["filename"].split("/"):
        raise UserError(f"'{name}' is not a file on the Hugging Face hub: write hf:OWNER/REPO/FILE")
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(match["repo_id"], match["filename"], revision=match["revision"]))
    except Exception as error:  # the client's errors share no base class
        raise UserError(
            f"cannot download {name} ({type(error).__name__}): check the name and the connection, "
            "and set HF_TOKEN for a private repository"
        ) from error


def _download_published_weights(name: str) -> Path:
    weights = PUBLISHED_WEIGHTS[name]
    if weights.source.startswith(_HUB_PREFIX):
        return _download_hub_file(weights.source)
    from torch import hub  # slow to import

    path = Path(hub.get_dir(), "adllie", str(weights.sha256), f"{name}.pth")
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            hub.download_url_to_file(weights.source, str(path), hash_prefix=weights.sha256, progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise UserError(
                f"cannot download {name} ({summarize_error(error)}): check the connection, "
                f"or download {weights.source} and pass its path"
            ) from error
    return path


def resolve_weights_path(weights: str | os.PathLike[str]) -> Path:
    """Return the local file that `weights` names, downloading it if necessary. An existing file takes precedence."""
    path = Path(weights).expanduser()
    name = path.as_posix()
    if name in MODEL_NAMES and not path.is_file():
        return get_packaged_path(name)
    if name in PUBLISHED_WEIGHTS and not path.is_file():
        return _download_published_weights(name)
    return _download_hub_file(name) if name.startswith(_HUB_PREFIX) and not path.is_file() else path
