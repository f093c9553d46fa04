"""Compiles a network or an objective: as one graph, or region by region where one would take too long."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from adllie_arch.backbone import Backbone
from adllie_arch.regions import apply_compiled, use_region_compiler
from adllie_model.runtime.acceleration import find_unverified_code
from adllie_model.runtime.graph_cache import StoredFunction

_MAX_VARIANTS = 1024  # of one function: each width of a region, in each progressive phase
_MAX_UNVERIFIED_VARIANTS = 8  # a step counter would recompile at every step; past this limit, its function runs eagerly


def configure_compile_cache() -> str:
    """Move Inductor's and Triton's caches from the temporary directory, which a reboot or a cluster job empties."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir  # slow to import

    if cache_dir() == default_cache_dir():  # the user has not set TORCHINDUCTOR_CACHE_DIR
        directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "adllie", "compiled")
        with contextlib.suppress(OSError):  # a read-only home directory
            directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory.absolute())
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(cache_dir(), "triton"))
    return cache_dir()


def _get_inductor_options(network: Backbone) -> dict[str, Any]:
    if not next(network.parameters()).is_cuda:
        return {}
    from adllie_model.runtime.kernel_rewrite import KernelRewrite  # imports Triton

    return {
        "joint_custom_pre_pass": KernelRewrite(),
        # Our networks choose each map's layout. Inductor would make the spectra channels last, and FFTs would undo it.
        "layout_optimization": network.is_third_party,
        "online_softmax": False,  # it cannot split a reduction over all pixels, and warns
        "graph_partition": False,  # serves only Inductor's own CUDA graphs, and takes seconds
        "triton.autotune_pointwise": False,  # would compile and time hundreds of memory-bound kernels twice or more
    }


@contextlib.contextmanager
def _patch_compiler_config(recompile_limit: int, suppress_errors: bool) -> Iterator[None]:
    """These private settings are global, so they hold only during our own compiled calls."""
    dynamo_settings = {
        "optimize_ddp": False,  # the networks are too small to gain from a split graph
        "recompile_limit": recompile_limit,
        "suppress_errors": suppress_errors,
        "accumulated_recompile_limit": _MAX_VARIANTS,
        "skip_nnmodule_hook_guards": False,  # a block with a DA-MoE site must not reuse another block's graph
    }
    autograd_settings = {
        "backward_pass_autocast": "off",  # autocast would lower the float32 layers' gradients to bf16
        "force_non_lazy_backward_lowering": True,  # a failure during the backward pass could not be suppressed
    }
    with torch._dynamo.config.patch(dynamo_settings), torch._functorch.config.patch(autograd_settings):
        yield


class CompiledModule(nn.Module):
    """Calls `caller`, which is or uses `network`, compiled. `settings` replace our defaults for `torch.compile`.

    If the network compiles by region, the few layers between the regions run eagerly. Compiled code is in place only
    during a call, so validation and copies of the network stay eager.
    """

    def __init__(self, caller: nn.Module, network: Backbone, **settings: Any) -> None:
        super().__init__()
        directory = Path(configure_compile_cache(), "functions")
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # the float32 products need their precision
        self.caller, self.is_regional = caller, network.compiles_by_region
        settings = settings or {"options": _get_inductor_options(network)}
        self.kernel_rewrite = settings.get("options", {}).get("joint_custom_pre_pass")
        is_stateless = not find_unverified_code(caller)
        self.recompile_limit = _MAX_VARIANTS if is_stateless or self.is_regional else _MAX_UNVERIFIED_VARIANTS
        self.suppresses_errors = False  # if set, code that fails to compile runs eagerly
        compiler: Any = torch.compile
        if is_stateless and "options" in settings:  # only Inductor's code can be stored
            compiler = functools.partial(StoredFunction, directory=directory)
        self.compiler = functools.cache(functools.partial(compiler, dynamic=False, **settings))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _patch_compiler_config(self.recompile_limit, self.suppresses_errors), use_region_compiler(self.compiler):
            return self.caller(*args, **kwargs) if self.is_regional else apply_compiled(self.caller, *args, **kwargs)
