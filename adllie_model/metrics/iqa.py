"""BRISQUE, PI and FID, through pyiqa. Its licence is non-commercial, so it is an extra."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from adllie_arch.checkpoint_file import verify_checksums
from adllie_model.metrics.loading import import_extra, translate_load_errors
from adllie_model.metrics.metric import Metric, NotComputableError, SetMetric, require_size
from adllie_model.overrides import override_items

_INCEPTION_INPUT_SIZE = 299


@contextlib.contextmanager
def prepare_loading(file_name: str, weights: str | None) -> Iterator[str | None]:
    """Yield the path of local weights, or None. Keeps pyiqa from unpickling code and from advancing the RNG."""
    if weights:
        verify_checksums(Path(weights).expanduser())
    weights_only = override_items(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0")
    with translate_load_errors(f"pyiqa's {file_name}", weights), weights_only, torch.random.fork_rng(devices=[]):
        yield str(Path(weights).expanduser().absolute()) if weights else None


@functools.cache
def _load_brisque(weights: str | None) -> nn.Module:
    module = import_extra("pyiqa.archs.brisque_arch")
    with prepare_loading("brisque_svm_weights.pth", weights) as path:
        return module.BRISQUE(pretrained_model_path=path)


@functools.cache
def _load_nrqm_and_niqe(weights: str | None) -> tuple[nn.Module, nn.Module]:
    """Return the two components of pyiqa's PI, whose own constructor takes no paths."""
    module = import_extra("pyiqa.archs.nrqm_arch")
    with prepare_loading("NRQM_model.mat with niqe_modelparameters.mat beside it", weights) as path:
        niqe_path = path and str(Path(path).with_name("niqe_modelparameters.mat"))
        return (
            module.NRQM(crop_border=4, color_space="ycbcr", pretrained_model_path=path),
            module.NIQE(crop_border=4, color_space="ycbcr", pretrained_model_path=niqe_path),
        )


@functools.cache
def _load_inception(weights: str | None) -> nn.Module:
    module = import_extra("pyiqa.archs.inception")
    with (
        prepare_loading("pt_inception-2015-12-05-6726825d.pth", weights) as path,
        override_items(vars(module), FID_WEIGHTS_URL=path or module.FID_WEIGHTS_URL),
    ):
        return module.InceptionV3().eval()


def _compute_no_reference_score(network: nn.Module, image: Tensor) -> Tensor:
    if torch.equal(*image.flatten(1).aminmax(dim=1)):  # BRISQUE would score the edge of its own padding
        raise NotComputableError("too little texture")
    try:
        return network(image[None] / 255).squeeze()
    except (AssertionError, torch.linalg.LinAlgError) as error:  # pyiqa could not fit its distributions
        raise NotComputableError("too little texture") from error


@dataclass(frozen=True)
class BRISQUE(Metric):
    weights: str | None = None
    better = "lower"
    needs_reference = False
    definition = "BRISQUE, as pyiqa's"

    def __post_init__(self) -> None:
        _load_brisque(self.weights)

    def __call__(self, image: Tensor, reference: object) -> Tensor:
        require_size(image, 14)  # the 7x7 window, at half scale
        return _compute_no_reference_score(_load_brisque(self.weights), image)


@dataclass(frozen=True)
class PI(Metric):
    weights: str | None = None
    better = "lower"
    needs_reference = False
    definition = "PI, (10 - NRQM + NIQE) / 2, as pyiqa's"

    def __post_init__(self) -> None:
        _load_nrqm_and_niqe(self.weights)

    def __call__(self, image: Tensor, reference: object) -> Tensor:
        require_size(image, 104)  # one of NIQE's blocks, and the border
        nrqm, niqe = (_compute_no_reference_score(network, image) for network in _load_nrqm_and_niqe(self.weights))
        return (10 - nrqm + niqe) / 2


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Frechet distance between Gaussians fitted to the rows of two matrices.

    With covariances A'A and B'B, the trace of the root of their product is the nuclear norm of AB'. That is exact for
    a set with fewer images than features, where a matrix square root is ill-conditioned, and is cheap in that case.
    """
    samples = [rows.double() for rows in (first, second)]
    a, b = (torch.linalg.qr((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5, mode="r").R for rows in samples)
    mean_term = (samples[0].mean(0) - samples[1].mean(0)).square().sum()
    return max(float(mean_term + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()), 0.0)


def _resize_for_inception(image: Tensor) -> Tensor:
    """Resize as clean-fid does (Parmar et al. 2022): Pillow's antialiased bicubic, on floats."""
    size = (_INCEPTION_INPUT_SIZE, _INCEPTION_INPUT_SIZE)
    planes = [Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in image.float().cpu().numpy()]
    return (torch.from_numpy(np.array(planes)).clamp(0, 255) - 128) / 128


@dataclass(frozen=True)
class FID(SetMetric):
    weights: str | None = None
    better = "lower"
    definition = "FID of the whole set against its references, Inception-v3 after clean resizing, as pyiqa's"

    def __post_init__(self) -> None:
        _load_inception(self.weights)

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        pair = torch.stack([_resize_for_inception(image), _resize_for_inception(reference)]).to(image.device)
        return _load_inception(self.weights).to(image.device)(pair)[0].flatten(1)

    def aggregate_features(self, features: Sequence[Tensor]) -> float:
        if len(features) < 2:
            raise NotComputableError("fewer than two images")
        return compute_frechet_distance(*torch.stack(list(features), 1).cpu())
