"""One update of the weights. The eager path and the fast path both run `TrainingStep.update`."""

import copy
import gc
import logging
import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from adllie_arch.backbone import Outputs
from adllie_arch.errors import UserError
from adllie_model.runtime.acceleration import Tuning, store_channels_last
from adllie_model.runtime.compilation import CompiledModule, configure_compile_cache
from adllie_model.runtime.cuda_graph import GraphedStep, use_stream
from adllie_model.runtime.device import disable_cudnn_benchmark
from adllie_model.runtime.fallback import find_failure, preserve_state
from adllie_model.runtime.progress import report_compile_progress
from adllie_model.training.batch import Batch, split_batch
from adllie_model.training.config import TrainingConfig
from adllie_model.training.freezing import freeze_by_name, get_trainable_parameters
from adllie_model.training.guard import Guard
from adllie_model.training.objective import Objective
from adllie_model.training.optimizer import build_optimizer, load_optimizer_state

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
        """`ddp_options` is None outside distributed training. `log` receives compiling's progress and failures."""
        self.log, self.ddp_options = log, ddp_options
        if not config.optim_g.supports_device_skip:
            tuning = replace(tuning, fused_optimiser=False)
        self.verified_shapes: set[torch.Size] = set()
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

        self.stream = torch.cuda.Stream() if tuning.cuda_graph else None
        self.compiled = CompiledModule(objective, network) if tuning.compiled else None
        self._build_forward()
        # After DDP has given every rank the same weights.
        self.ema = copy.deepcopy(network).eval() if config.ema_decay else None

    def _build_forward(self) -> None:
        self.local_forward = self.compiled if self.compiled and self.tuning.compiled else self.objective
        self.forward: nn.Module = self.local_forward
        if self.ddp_options is not None:
            # A 1x1 weight is the same in both layouts, but DDP compares the strides of its size-1 axes too.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            with use_stream(self.stream):  # DDP's gradient hooks run on the stream that was current at their creation
                self.forward = DistributedDataParallel(self.forward, **self.ddp_options)
        warm_up = _WARM_UP_STEPS if self.ddp_options is None else _DDP_WARM_UP_STEPS
        # A replay would repeat an unfused optimizer's Python state and learning rate, so it runs after the graph.
        function = self.update if self.tuning.fused_optimiser else self._compute_gradients
        self.graphed = GraphedStep(function, self.stream, warm_up) if self.stream else None

    def __call__(self, batch: Batch, learning_rate: float) -> Outputs:
        """`batch` has the samples of all `accumulation_steps` micro-batches."""
        try:
            with self._limit_cudnn_search():
                self._verify_tuning(batch)
                group = self.optimizer.param_groups[0]
                group["lr"] = group["lr"].fill_(learning_rate) if self.tuning.fused_optimiser else learning_rate
                return self._run_update(batch)
        except torch.OutOfMemoryError as error:
            remedy = "lower gt_size, or lower batch_size_per_gpu and raise train.accumulation_steps"
            raise UserError(f"the GPU is out of memory: {remedy}") from error

    def _verify_tuning(self, batch: Batch) -> None:
        """Compile and capture ahead of the update, where a failure has no effect and all ranks can agree on it."""
        shape = batch["gt"].shape
        is_new = shape not in self.verified_shapes and (self.tuning.compiled or not self.verified_shapes)
        while is_new and not self.tuning.is_eager:
            self.verified_shapes.add(shape)
            is_new = not self._attempt(lambda: self._run_trial(batch), "compiled" if self.tuning.compiled else "tuned")
        if self.graphed and self.graphed.needs_capture(batch):
            self._attempt(self.graphed.capture_graph, "captured")

    def _run_trial(self, batch: Batch) -> None:
        """Run both passes without DDP, as a rank that fails between collective calls would block the others."""
        progress = (
            report_compile_progress(self.log, configure_compile_cache()) if self.tuning.compiled else nullcontext()
        )
        if self.graphed:
            self.graphed.release_graph()  # that of the previous shape
        try:
            with progress, use_stream(self.stream):
                self._accumulate_gradients(self._upload_batch(batch), self.local_forward)
        finally:
            self.optimizer.zero_grad()
        if self.compiled:  # unverified code may be compiled again at any step
            self.compiled.suppresses_errors = self.config.fast == "auto"

    def _attempt(self, function: Callable[[], None], stage: str) -> bool:
        """Call `function` without lasting effects. If it fails on any rank, lower the tuning and return False."""
        with preserve_state(self.objective, self.device):
            cause = find_failure(function, is_distributed=self.ddp_options is not None)
        if cause is None:
            return True
        if self.config.fast != "auto":
            raise UserError(f"the step cannot be {stage} ({cause}): set train.fast to auto or false")
        self.tuning = replace(self.tuning, cuda_graph=False) if stage == "captured" else self.tuning.lower_level()
        self.log(f"The step cannot be {stage} ({cause}). Continuing with: {self.tuning}.")
        if isinstance(self.forward, DistributedDataParallel):  # it may be waiting for a backward pass
            self.forward._remove_autograd_hooks()
        self.stream = self.stream if self.tuning.cuda_graph else None
        self.forward, self.graphed = self.objective, None
        self.optimizer.zero_grad()
        gc.collect()  # a reference cycle holds the graph's memory
        if not self.tuning.channels_last:
            store_channels_last(self.objective, False)
            self.load_optimizer_state(self.optimizer.state_dict())  # in the new layout
        self._build_forward()
        return False

    def _upload_batch(self, batch: Batch) -> Batch:
        """A compiled step gets the strides of the CUDA graph's inputs, since others would compile again."""
        batch = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        if not self.compiled:
            return batch
        return {key: value.clone(memory_format=torch.contiguous_format) for key, value in batch.items()}

    def _run_update(self, batch: Batch) -> Outputs:
        if self.graphed is None:
            return self.update(self._upload_batch(batch))
        log_tensors = self.graphed(batch)
        if not self.tuning.fused_optimiser:
            self._apply_gradients()
        return log_tensors

    def _limit_cudnn_search(self) -> AbstractContextManager[None]:
        """The eager path keeps BasicSR's setting."""
        return disable_cudnn_benchmark() if self.tuning.channels_last else nullcontext()

    def update(self, batch: Batch) -> Outputs:
        """Update the weights from a batch on the device, and return the tensors to log."""
        log_tensors = self._compute_gradients(batch)
        self._apply_gradients()
        return log_tensors

    def _compute_gradients(self, batch: Batch) -> Outputs:
        """Accumulate, check and clip the gradients of the whole batch, with no host synchronization."""
        statistics = self.guard.copy_statistics()
        losses, log_tensors = self._accumulate_gradients(batch, self.forward)
        norm = self._compute_gradient_norm(self.clipped)
        self.guard.check_finite([*losses, norm, self._compute_gradient_norm(self.unclipped)], statistics)
        if self.config.grad_clip:
            nn.utils.clip_grads_with_norm_(self.clipped, self.config.grad_clip, norm)
        return log_tensors

    def _accumulate_gradients(self, batch: Batch, forward: nn.Module) -> tuple[list[Tensor], Outputs]:
        """Return each micro-batch's loss, and the tensors to log."""
        self.optimizer.zero_grad()
        for layer in self.frozen.norm_layers:  # validation ends with `network.train()`
            layer.eval()
        micro_batches = split_batch(batch, self.config.accumulation_steps)
        weights = [len(micro_batch["lq"]) / len(batch["lq"]) for micro_batch in micro_batches]
        losses, results = [], []
        for micro_batch, weight in zip(micro_batches, weights, strict=True):
            is_last = micro_batch is micro_batches[-1]
            with forward.no_sync() if isinstance(forward, DistributedDataParallel) and not is_last else nullcontext():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.tuning.bf16, cache_enabled=False):
                    loss, log_tensors = forward(micro_batch)
                (loss if weight == 1 else weight * loss).backward()
            losses.append(loss.detach())
            results.append(log_tensors)
        return losses, _merge_log_tensors(results, weights)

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

    def get_kernel_selector(self) -> Any:
        """Return the `KernelSelector` of the compiled step, or None if it uses no kernels."""
        return self.compiled and self.compiled.kernel_rewrite and self.compiled.kernel_rewrite.selector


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
