"""The metrics with learned weights: LPIPS through its authors' package, and the others through pyiqa.

Both packages are extras, and pyiqa's licence is non-commercial.
"""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from adllie_arch.checkpoint import read_state
from adllie_arch.checkpoint_file import verify_checksums
from adllie_arch.errors import UserError, require_extra, suggest_alternative, summarize_error
from adllie_model.losses.vgg import download_weights
from adllie_model.metrics.metric import Metric, NotComputableError, SetMetric, require_size
from adllie_model.overrides import override_items

_INCEPTION_INPUT_SIZE = 299
_TRUNK_NAMES = {"alex": "AlexNet", "vgg": "VGG-16"}
_MIN_INPUT_SIZES = {"alex": 31, "vgg": 16}


@contextlib.contextmanager
def _translate_load_errors(description: str, weights: str | None) -> Iterator[None]:
    """Convert a failure to download or read weights to a UserError, and hide the library's output."""
    if weights and not Path(weights).expanduser().is_file():
        raise UserError(f"there is no file {weights}: correct the path of {description}")
    try:
        with contextlib.redirect_stdout(None), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # pyiqa uses deprecated torchvision arguments
            yield
    except Exception as error:  # failed downloads and corrupt files raise many exception types
        if weights:
            raise UserError(f"{weights} is damaged, or is not {description}: pass a valid copy") from error
        raise UserError(
            f"cannot download {description} ({type(error.__cause__ or error).__name__}): go online, or pass a local "
            "copy with `weights:` in an option file or with --metric-weights"
        ) from error


def _load_trunk_weights(net: str, weights: str | None) -> dict[str, Tensor]:
    if weights or net == "vgg":  # the losses' VGG-16 file has torchvision's weights
        return read_state(weights or download_weights("vgg16"))
    from torchvision.models import AlexNet_Weights

    return dict(AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True))


@functools.cache
def _load_lpips(net: str, weights: str | None) -> nn.Module:
    lpips = require_extra("lpips", "LPIPS")
    # On the meta device no weights are initialized, which would take time and advance the run's RNG.
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # lpips uses deprecated torchvision arguments
        network = lpips.LPIPS(net=net, pretrained=False, pnet_rand=True, verbose=False)
    network.load_state_dict(read_state(str(files("lpips") / f"weights/v0.1/{net}.pth")), strict=False, assign=True)
    with _translate_load_errors(f"torchvision's ImageNet {_TRUNK_NAMES[net]}", weights):
        state = _load_trunk_weights(net, weights)
        trunk = {key: state["features." + key.partition(".")[2]].float().clone() for key in network.net.state_dict()}
        network.net.load_state_dict(trunk, assign=True)
    return network.requires_grad_(False)


@dataclass(frozen=True)
class LPIPS(Metric):
    """Zhang et al. 2018."""

    net: Literal["alex", "vgg"] = "alex"
    weights: str | None = None
    better = "lower"

    def __post_init__(self) -> None:
        _load_lpips(self.net, self.weights)

    @property
    def definition(self) -> str:
        return f"LPIPS 0.1 on {_TRUNK_NAMES[self.net]}" + (f" from {self.weights}" if self.weights else "")

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        require_size(image, _MIN_INPUT_SIZES[self.net])
        network = _load_lpips(self.net, self.weights).to(image.device)
        return network(image[None] / 255, reference[None] / 255, normalize=True).squeeze()


@contextlib.contextmanager
def _prepare_loading(file_name: str, weights: str | None) -> Iterator[str | None]:
    """Yield the path of local weights, or None. Keeps pyiqa from unpickling code and from advancing the RNG."""
    if weights:
        verify_checksums(Path(weights).expanduser())
    weights_only = override_items(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0")
    with _translate_load_errors(f"pyiqa's {file_name}", weights), weights_only, torch.random.fork_rng(devices=[]):
        yield str(Path(weights).expanduser().absolute()) if weights else None


@functools.cache
def _load_brisque(weights: str | None) -> nn.Module:
    module = require_extra("pyiqa.archs.brisque_arch", "this metric")
    with _prepare_loading("brisque_svm_weights.pth", weights) as path:
        return module.BRISQUE(pretrained_model_path=path)


@functools.cache
def _load_nrqm_and_niqe(weights: str | None) -> tuple[nn.Module, nn.Module]:
    """Return the two components of pyiqa's PI, whose own constructor takes no paths."""
    module = require_extra("pyiqa.archs.nrqm_arch", "this metric")
    with _prepare_loading("NRQM_model.mat with niqe_modelparameters.mat beside it", weights) as path:
        niqe_path = path and str(Path(path).with_name("niqe_modelparameters.mat"))
        return (
            module.NRQM(crop_border=4, color_space="ycbcr", pretrained_model_path=path),
            module.NIQE(crop_border=4, color_space="ycbcr", pretrained_model_path=niqe_path),
        )


@functools.cache
def _load_inception(weights: str | None) -> nn.Module:
    module = require_extra("pyiqa.archs.inception", "this metric")
    with (
        _prepare_loading("pt_inception-2015-12-05-6726825d.pth", weights) as path,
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


def get_pyiqa_config(name: str) -> Mapping[str, Any]:
    """Return pyiqa's entry for a metric, without loading its weights."""
    configs = require_extra("pyiqa.default_model_configs", "this metric").DEFAULT_CONFIGS
    if name not in configs:
        raise UserError(f"pyiqa has no metric '{name}': {suggest_alternative(name, configs)}")
    if "fid" in name or name == "inception_score":  # the names for which pyiqa takes directories
        raise UserError(f"pyiqa's {name} scores whole directories: use the metric fid (calculate_fid)")
    return configs[name]


@functools.cache
def _load_pyiqa_metric(name: str, weights: str | None, options_json: str) -> nn.Module:
    pyiqa = require_extra("pyiqa", "this metric")
    try:
        with _prepare_loading(f"weights for {name}", weights) as path:
            options = json.loads(options_json) | ({"pretrained_model_path": path} if path else {})
            return pyiqa.create_metric(name, device="cpu", **options)
    except UserError as error:
        if not isinstance(error.__cause__, ImportError | TypeError):
            raise
        remedy = "install that package" if isinstance(error.__cause__, ImportError) else "correct its options"
        raise UserError(f"pyiqa cannot build {name} ({summarize_error(error.__cause__)}): {remedy}") from error


@dataclass(frozen=True)
class PyiqaMetric(Metric):
    """`options` are the keywords of `pyiqa.create_metric`, and `weights` is its `pretrained_model_path`."""

    metric: str
    weights: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config = get_pyiqa_config(self.metric)
        object.__setattr__(self, "better", "lower" if config.get("lower_better") else "higher")
        object.__setattr__(self, "needs_reference", config["metric_mode"] == "FR")
        self._get_network()

    def _get_network(self) -> nn.Module:
        return _load_pyiqa_metric(self.metric, self.weights, json.dumps(self.options, sort_keys=True, default=str))

    @property
    def definition(self) -> str:
        options = "".join(f", {key}={value}" for key, value in self.options.items())
        source = f", from {self.weights}" if self.weights else ""
        return f"{self.metric} of pyiqa {require_extra('pyiqa', 'this metric').__version__}{options}{source}"

    def __call__(self, image: Tensor, reference: Tensor | None) -> Tensor:
        network = self._get_network().to(image.device)
        inputs = [image, reference] if self.needs_reference and reference is not None else [image]
        # Some metrics sample crops. A score must be repeatable, and must not advance a training run's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                return network(*(tensor[None] / 255 for tensor in inputs)).reshape(())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # each metric rejects a small or flat image with its own exception type
                raise NotComputableError(summarize_error(error)) from error
