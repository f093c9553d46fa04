"""Adapts a third-party module to the `Backbone` interface, and adds the defence to it."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, check_rgb_channels
from adllie_arch.defence.plus import Plus
from adllie_arch.defence.site_search import find_sites
from adllie_arch.errors import UserError, format_truncated_list, summarize_error
from adllie_arch.foreign_module import (
    PROBE_ERRORS,
    call_module,
    copy_module,
    find_min_size,
    find_size_multiple,
    get_float_parameter,
    is_rgb_batch,
)

_logger = logging.getLogger(__name__)
_PROBE_SIZE = 64
_MAX_LISTED_SITES = 40


def _strip_wrapper_prefix(module: "Wrapped", state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    metadata["sites"] = module._site_names  # `torch.save` keeps a state dict's metadata
    entries = {key: state.pop(key) for key in list(state) if key.startswith(prefix + "network.")}
    state.update({prefix + key.removeprefix(prefix + "network."): value for key, value in entries.items()})


def _add_wrapper_prefix(module: "Wrapped", state: dict[str, Tensor], prefix: str, metadata: Any, *args: Any) -> None:
    # The experts' keys are numbered, so they would also load at other sites of the same widths.
    has_experts = module.has_defence and any(key.startswith(prefix + "defence.blocks.") for key in state)
    if has_experts and (saved_names := metadata.get("sites", module._site_names)) != module._site_names:
        raise UserError(f"the state dict was saved with {saved_names}: pass those keywords to defend")
    keys = [key for key in state if key.startswith(prefix) and not key.startswith(prefix + "defence.")]
    entries = {key: state.pop(key) for key in keys}
    state.update({prefix + "network." + key.removeprefix(prefix): value for key, value in entries.items()})


class Wrapped(Backbone):
    """Wraps any RGB-to-RGB module as a backbone that keeps the module's own state-dict keys."""

    is_third_party = True

    def __init__(
        self,
        network: nn.Module,
        sites: Sequence[str] | str = (),
        bottleneck: Sequence[str] | str = (),
        size_multiple: int | None = None,
        output: int | str | None = None,
    ) -> None:
        """`sites` get both experts and `bottleneck` the Gaussian one, each on the output of the named submodule.

        `size_multiple` defaults to the module's attribute of that name, or else is probed. `output` is the index or key
        of the result in a list or dict; the default is the attribute `main_output`, or else the largest RGB tensor.
        """
        super().__init__()
        if "defence" in dict(network.named_children()):
            raise UserError(
                f"{type(network).__name__} has a submodule named 'defence', which checkpoints reserve for "
                "adllie's defence: rename it, or pass the plain network"
            )
        self.network, self._main_output = network, output
        declared = None if isinstance(network, Backbone) else network  # a Backbone pads its own input
        size_multiple = getattr(declared, "size_multiple", None) if size_multiple is None else size_multiple
        if size_multiple is not None and size_multiple < 1:
            raise UserError(f"size_multiple must be at least 1, got {size_multiple}")
        with self._use_probe_mode():
            self.size_multiple = size_multiple or find_size_multiple(network, self._compute_probe_result)
            self.min_size = self.size_multiple
            if declared is not None:
                self.min_size = find_min_size(network, self._compute_probe_result, self.size_multiple)
            probe_image = self.pad(self._make_probe_image(_PROBE_SIZE))
            self._channels = self._probe_network(probe_image)
            self._side_scales = self._probe_side_outputs(probe_image)
        self.register_state_dict_post_hook(_strip_wrapper_prefix)
        self.register_load_state_dict_pre_hook(_add_wrapper_prefix)
        self._site_names = {
            key: [names] if isinstance(names, str) else list(names)
            for key, names in (("bottleneck", bottleneck), ("sites", sites))
        }

    def _format_valid_sites(self) -> str:
        """A large network has thousands, so the outermost modules come first."""
        names = sorted(self._channels, key=lambda name: name.count("."))
        entries = (f"{name} ({self._channels[name]} channels)" for name in names)
        return "choose from " + format_truncated_list(entries, _MAX_LISTED_SITES)

    @contextlib.contextmanager
    def _use_probe_mode(self) -> Iterator[None]:
        training_modes = {module: module.training for module in self.network.modules()}
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # a reentrant checkpoint
                self.network.eval()
                yield
        finally:
            for module, mode in training_modes.items():
                module.training = mode

    def _make_probe_image(self, side: int) -> Tensor:
        parameter = get_float_parameter(self.network)
        return torch.full((1, 3, side, side), 0.5, dtype=parameter.dtype, device=parameter.device)

    def _compute_probe_result(self, side: int) -> Tensor:
        return self._call_network(self._make_probe_image(side))["image"]

    def _call_network(self, image: Tensor) -> Outputs:
        return call_module(self.network, image, self._main_output, warn=True)

    def _probe_side_outputs(self, image: Tensor) -> dict[str, tuple[float, ...]]:
        """Return the height and width of each RGB side output in training, relative to the result's."""
        for module in self.network.modules():  # a layer with buffers, such as BatchNorm, would update them
            module.training = module is self.network or not list(module.buffers(recurse=False))
        try:
            with torch.random.fork_rng([]):  # dropout must not change the initial weights of later layers
                outputs = self._call_network(image)
        except PROBE_ERRORS:  # a network for inference only
            return {}
        height, width = outputs.pop("image").shape[-2:]
        return {
            name: (output.shape[2] / height, output.shape[3] / width)
            for name, output in outputs.items()
            if is_rgb_batch(output)
        }

    def _probe_network(self, image: Tensor) -> dict[str, int]:
        """Run once to set `scale`. Return the channel count of each submodule that outputs one feature map."""
        shapes: dict[nn.Module, list[Any]] = {module: [] for module in self.network.modules()}

        def record_shape(module: nn.Module, inputs: Any, output: Any) -> None:
            shapes[module].append(output.shape if isinstance(output, Tensor) else ())

        hooks = [module.register_forward_hook(record_shape) for module in shapes]
        try:
            output = self._call_network(image)["image"]
        except UserError:
            raise
        except PROBE_ERRORS as error:
            raise UserError(
                f"{type(self.network).__name__} fails on a {image.shape[-1]}x{image.shape[-1]} RGB image "
                f"({summarize_error(error)}): use a network that takes one tensor of 3 channels"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if output.ndim != 4:
            raise UserError(f"{type(self.network).__name__} returns shape {tuple(output.shape)}: return (B, 3, H, W)")
        check_rgb_channels((3, output.shape[1]), type(self.network).__name__)
        self.scale = output.shape[-1] // image.shape[-1]
        single_call_shapes = {
            name: shapes[module][0] for name, module in self.network.named_modules() if len(shapes[module]) == 1
        }
        return {name: shape[1] for name, shape in single_call_shapes.items() if name and len(shape) == 4}

    def restore(self, image: Tensor) -> Outputs:
        return call_module(self.network, image, self._main_output)

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        """Return the reference at each RGB side output's size, for deep supervision."""
        height, width = (self.scale * side for side in image.shape[-2:])
        sizes = {
            name: (max(round(height * row_scale), 1), max(round(width * column_scale), 1))
            for name, (row_scale, column_scale) in self._side_scales.items()
        }
        return {name: F.interpolate(reference, size, mode="area") for name, size in sizes.items()}

    def sites(self) -> list[Site]:
        entries = [(name, key == "bottleneck") for key, names in self._site_names.items() for name in names]
        if unknown := [name for name, _ in entries if name not in self._channels]:
            raise UserError(f"'{unknown[0]}' is not a site of this network: {self._format_valid_sites()}")
        return [Site(f"network.{name}", self._channels[name], is_bottleneck) for name, is_bottleneck in entries]


def as_backbone(module: nn.Module) -> Backbone:
    """Return `module` if it is a `Backbone`, and otherwise a wrapper that shares its weights."""
    return module if isinstance(module, Backbone) else Wrapped(module)


class Defended(Plus, Wrapped):
    """`Defended(network, sites=["up1", "up2"], bottleneck="down2")` is the Plus form of any network.

    Without both keywords it finds the sites itself. It also takes `size_multiple`, `output`, and those of `Plus`.
    """

    _has_inferred_sites = False

    def restore(self, image: Tensor) -> Outputs:
        may_train = self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if may_train and not image.requires_grad and not next(self.network.parameters(), image).requires_grad:
            # After frozen layers, a reentrant checkpoint would have no input that requires a gradient.
            image = image.detach().requires_grad_().clone()
        return super().restore(image)

    def _find_site_names(self) -> dict[str, list[str]]:
        with contextlib.suppress(NotImplementedError):
            if isinstance(self.network, Backbone) and (declared := self.network.sites()):
                bottleneck = [site.module for site in declared if site.bottleneck]
                return {"bottleneck": bottleneck, "sites": [site.module for site in declared if not site.bottleneck]}

        def compute_result(module: nn.Module, side: int) -> Tensor:
            return call_module(module, self._make_probe_image(side), self._main_output)["image"]

        try:
            with self._use_probe_mode():
                names = find_sites(
                    self.network, compute_result, self.pad(self._make_probe_image(_PROBE_SIZE)).shape[-1]
                )
            cause = "no submodule that runs once outputs a feature map that the result depends on"
        except PROBE_ERRORS as error:
            names, cause = {}, summarize_error(error)
        if not any(names.values()):
            remedy = f"set sites, and {self._format_valid_sites()}"
            remedy = remedy if self._channels else "pass a feature map through an nn.Identity submodule"
            raise UserError(f"found no site in {type(self.network).__name__} ({cause}): {remedy}")
        return names

    def sites(self) -> list[Site]:
        if not any(self._site_names.values()):
            self._site_names, self._has_inferred_sites = self._find_site_names(), True
            listing = ", ".join(f"{key}={names}" for key, names in self._site_names.items())
            _logger.info("Defending %s at %s.", type(self.network).__name__, listing)
        return super().sites()

    def get_inferred_options(self) -> dict[str, Any]:
        return {key: list(names) for key, names in self._site_names.items()} if self._has_inferred_sites else {}


def defend(
    network: nn.Module, sites: Sequence[str] | str = (), bottleneck: Sequence[str] | str = (), **options: Any
) -> Defended:
    """Return a copy of `network` with the noise predictor, and a DA-MoE block after each named submodule.

    `sites` get both experts, and `bottleneck` only the Gaussian one. Without any, they are found and logged.
    `options` are the other keywords of `Defended`. Until it is trained, the copy gives the output of `network`, whose
    state-dict keys, device, dtype and mode it keeps.
    """
    if not isinstance(network, nn.Module):
        raise UserError(f"network must be an nn.Module instance, got {network!r:.80}: build the network first")
    if any(getattr(module, "has_defence", False) for module in network.modules()):
        raise UserError(f"{type(network).__name__} already has the defence: use it as it is, or pass the plain network")
    # Sites are forward hooks, so defending the same module twice would apply each block twice.
    defended = Defended(copy_module(network), sites, bottleneck, **options)
    parameter = get_float_parameter(network)
    defended.defence.to(parameter.device, parameter.dtype)
    # `train()` would also change the layers that the user has put in eval mode.
    defended.training = defended.defence.train(network.training).training
    return defended
