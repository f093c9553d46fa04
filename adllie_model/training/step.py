"""One update of the weights. The eager path and the fast path both run `TrainingStep.update`."""

import contextlib
import copy
import logging
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from adllie_arch.backbone import Outputs
from adllie_arch.errors import UserError
from adllie_model.runtime.acceleration import Tuning, disable_cudnn_benchmark, make_fast_path_error, store_channels_last
from adllie_model.runtime.compilation import CompiledModule, configure_compile_cache
from adllie_model.runtime.cuda_graph import GraphedStep
from adllie_model.runtime.progress import report_compile_progress
from adllie_model.training.batch import Batch, split_batch
from adllie_model.training.config import TrainingConfig
from adllie_model.training.freezing import freeze_by_name, get_trainable_parameters
from adllie_model.training.objective import Objective
from adllie_model.training.optimizer import build_optimizer, load_optimizer_state
from adllie_model.training.safety.guard import Guard

_logger = logging.getLogger(__name__)
_WARM_UP_STEPS, _DDP_WARM_UP_STEPS = 3, 12  # DDP times its first ten steps with events, which a graph cannot hold


def seed_global_generators(run_seed: int, iteration: int, rank: int, device: torch.device) -> None:
    """A third-party network may use dropout or stochastic depth, which must be reproduced after a resume."""
    seed = int(np.random.SeedSequence((run_seed, iteration, rank)).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":  # a CUDA graph reads the generator's seed and offset at each replay
        torch.cuda.manual_seed(seed)


def _merge_log_tensors(results: Sequence[Outputs], weights: Sequence[float]) -> Outputs:
    """Average the scalars of the micro-batches by `weights`, and concatenate the per-sample tensors."""
    if len(results) == 1:
        return results[0]
    return {
        name: torch.cat([result[name] for result in results])
        if value.ndim
        else torch.stack([weight * result[name] for weight, result in zip(weights, results, strict=True)]).sum()
        for name, value in results[0].items()
    }


class TrainingStep:
    """Owns the optimizer, the EMA and the non-finite guard. Calling it performs one update."""

    def __init__(
        self,
        objective: Objective,
        config: TrainingConfig,
        tuning: Tuning,
        device: torch.device,
        ddp_options: dict[str, Any] | None = None,
        log: Callable[[str], object] = _logger.info,
    ) -> None:
        """`ddp_options` is None outside distributed training. `log` receives the progress of compiling."""
        self.log = log
        if not config.optim_g.supports_device_skip:
            tuning = replace(tuning, fused_optimiser=False)
        self.compiled_shapes: set[torch.Size] = set()
        self.objective, self.config, self.tuning, self.device = objective.to(device).train(), config, tuning, device
        network = objective.network
        if tuning.channels_last:
            store_channels_last(objective)
        self.frozen = freeze_by_name(network, config.freeze)
        self.optimizer = build_optimizer(get_trainable_parameters(objective), config.optim_g, tuning)
        # Their gradients far exceed a clipping norm of 0.01, and would scale the backbone's towards zero.
        unclipped = set(network.get_unclipped_parameters())
        self.clipped = [parameter for parameter in get_trainable_parameters(network) if parameter not in unclipped]
        self.unclipped = list(set(get_trainable_parameters(objective)) - set(self.clipped))
        self.guard = Guard(objective, device, distributed=ddp_options is not None)

        self.forward: Callable[[Batch], Any] = (
            CompiledModule(objective, objective.network) if tuning.compiled else objective
        )
        stream = torch.cuda.Stream() if tuning.cuda_graph else None
        if ddp_options is not None:
            self._wrap_in_ddp(ddp_options, stream)
        # After DDP has given every rank the same weights.
        self.ema = copy.deepcopy(network).eval() if config.ema_decay else None
        warm_up = _WARM_UP_STEPS if ddp_options is None else _DDP_WARM_UP_STEPS
        # A replay would repeat an unfused optimizer's Python state and learning rate, so it runs after the graph.
        captured_function = self.update if tuning.fused_optimiser else self._compute_gradients
        self.graphed = GraphedStep(captured_function, stream, warm_up) if stream else None

    def _wrap_in_ddp(self, options: dict[str, Any], stream: torch.cuda.Stream | None) -> None:
        # A 1x1 weight is the same in both layouts, but DDP compares the strides of its size-1 axes too.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        if stream is None:
            self.forward = DistributedDataParallel(self.forward, **options)
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # DDP's gradient hooks run on the stream that was current at their creation
            self.forward = DistributedDataParallel(self.forward, **options)
        torch.cuda.synchronize()

    def __call__(self, batch: Batch, learning_rate: float) -> Outputs:
        """`batch` has the samples of all `accumulation_steps` micro-batches."""
        group = self.optimizer.param_groups[0]
        group["lr"] = group["lr"].fill_(learning_rate) if self.tuning.fused_optimiser else learning_rate
        try:
            with self._report_if_compiling(batch["gt"].shape), self._limit_cudnn_search():
                return self._run_update(batch)
        except torch.OutOfMemoryError as error:
            remedy = "lower gt_size, or lower batch_size_per_gpu and raise train.accumulation_steps"
            raise UserError(f"the GPU is out of memory: {remedy}") from error
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise make_fast_path_error("compiled", error) from error

    def _run_update(self, batch: Batch) -> Outputs:
        if self.graphed is None:
            return self.update({key: value.to(self.device, non_blocking=True) for key, value in batch.items()})
        log_tensors = self.graphed(batch)
        if not self.tuning.fused_optimiser:
            self._apply_gradients()
        return log_tensors

    def _limit_cudnn_search(self) -> contextlib.AbstractContextManager[None]:
        """The eager path keeps BasicSR's setting."""
        return disable_cudnn_benchmark() if self.tuning.channels_last else contextlib.nullcontext()

    def _report_if_compiling(self, shape: torch.Size) -> contextlib.AbstractContextManager[None]:
        if not self.tuning.compiled or shape in self.compiled_shapes:
            return contextlib.nullcontext()
        self.compiled_shapes.add(shape)
        return report_compile_progress(self.log, configure_compile_cache())

    def update(self, batch: Batch) -> Outputs:
        """Update the weights from a batch on the device, and return the tensors to log."""
        log_tensors = self._compute_gradients(batch)
        self._apply_gradients()
        return log_tensors

    def _compute_gradients(self, batch: Batch) -> Outputs:
        """Accumulate, check and clip the gradients of the whole batch, with no host synchronization."""
        self.optimizer.zero_grad()
        for layer in self.frozen.norm_layers:  # validation ends with `network.train()`
            layer.eval()
        statistics = self.guard.copy_statistics()
        micro_batches = split_batch(batch, self.config.accumulation_steps)
        weights = [len(micro_batch["lq"]) / len(batch["lq"]) for micro_batch in micro_batches]
        losses, results = [], []
        for micro_batch, weight in zip(micro_batches, weights, strict=True):
            with self._defer_all_reduce(micro_batch is not micro_batches[-1]):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.tuning.bf16, cache_enabled=False):
                    loss, log_tensors = self.forward(micro_batch)
                (loss if weight == 1 else weight * loss).backward()
            losses.append(loss.detach())
            results.append(log_tensors)
        norm = self._compute_gradient_norm(self.clipped)
        self.guard.check_finite([*losses, norm, self._compute_gradient_norm(self.unclipped)], statistics)
        if self.config.grad_clip:
            nn.utils.clip_grads_with_norm_(self.clipped, self.config.grad_clip, norm)
        return _merge_log_tensors(results, weights)

    def _defer_all_reduce(self, is_deferred: bool) -> contextlib.AbstractContextManager[None]:
        if is_deferred and isinstance(self.forward, DistributedDataParallel):
            return self.forward.no_sync()
        return contextlib.nullcontext()

    def _apply_gradients(self) -> None:
        """Step the optimizer and the EMA, unless the guard has rejected the gradients."""
        skip = (self.guard.streak > 0).float()
        if self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = skip  # type: ignore[attr-defined]  # as GradScaler sets it
            self.optimizer.step()
        elif not skip:  # on a GPU, reading it synchronizes
            self.optimizer.step()
        if self.ema is not None:
            _update_ema(self.ema, self.objective.network, (1 - skip) * (1 - self.config.ema_decay))

    def _compute_gradient_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return nn.utils.get_total_norm(gradients) if gradients else torch.zeros((), device=self.device)

    def load_optimizer_state(self, saved: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, self.config.optim_g, saved)


def _list_state_tensors(network: nn.Module) -> tuple[list[Any], list[Any]]:
    """Return the tensors that an EMA averages, and those that it copies.

    BatchNorm's statistics are already moving averages. A non-persistent buffer is a cache, whose shape may change.
    """
    averaged: list[Any] = []
    copied: list[Any] = []
    for parameter in network.parameters():
        (averaged if parameter.is_floating_point() or parameter.is_complex() else copied).append(parameter)
    for module in network.modules():
        buffers = module._buffers.items()
        copied += [
            item for name, item in buffers if item is not None and name not in module._non_persistent_buffers_set
        ]
    return averaged, copied


@torch.no_grad()
def _update_ema(ema: nn.Module, network: nn.Module, weight: Tensor) -> None:
    (ema_averaged, ema_copied), (averaged, copied) = _list_state_tensors(ema), _list_state_tensors(network)
    deltas = torch._foreach_sub(averaged, ema_averaged)
    torch._foreach_mul_(deltas, weight)  # with a weight on the device, lerp would launch one kernel per tensor
    torch._foreach_add_(ema_averaged, deltas)
    if copied:
        torch._foreach_copy_(ema_copied, copied)
