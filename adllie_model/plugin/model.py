"""ADLLIEModel: implements BasicSR's model interface by delegating to the training and evaluation packages."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from basicsr.data import build_dataloader, build_dataset
from basicsr.models.base_model import BaseModel
from basicsr.utils import get_root_logger

from adllie_arch.backbone import Backbone, Outputs, check_rgb_channels
from adllie_arch.errors import UserError
from adllie_model.options import Count, build_from_options, parse_block
from adllie_model.plugin import builders
from adllie_model.plugin.builders import parse_network_options
from adllie_model.plugin.hold_out import check_hold_out, collect_data_records
from adllie_model.plugin.validation import build_best_score_config, build_validator, find_validation_dataset
from adllie_model.runtime.acceleration import choose_tuning
from adllie_model.training import state, weights
from adllie_model.training.batch import Batch
from adllie_model.training.freezing import freeze_by_name, get_trainable_parameters
from adllie_model.training.guard import has_diverged, make_divergence_error
from adllie_model.training.monitoring import build_attack_previews, compute_log_values
from adllie_model.training.retention import BestScoreTracker, CheckpointManager
from adllie_model.training.shutdown import ShutdownHandler
from adllie_model.training.step import TrainingStep, seed_global_generators


@dataclass(frozen=True)
class _LoggerOptions:
    print_freq: Count  # in iterations
    save_checkpoint_freq: Count  # in iterations
    keep_checkpoints: Count | None = None  # keep only the newest checkpoints and states, at least two; None keeps all
    keep_best: str | None = None  # an entry of val.metrics on the first validation set; writes net_g_best.pth
    use_tb_logger: bool = False  # write TensorBoard events under tb_logger/
    wandb: Any = None  # `project` and `resume_id`; needs use_tb_logger and `pip install wandb`


class ADLLIEModel(BaseModel):
    """Trains and tests any registered network, with the paper's losses if they are configured."""

    @classmethod
    def prepare(cls, opt: dict[str, Any]) -> None:
        """Set, in place, the defaults that BasicSR's runners read before they build the model."""
        if opt["num_gpu"] > 1 and not opt["dist"]:  # BasicSR would multiply the batch for DataParallel
            logging.getLogger(__name__).warning(
                "Using one GPU. For several, start with torchrun and --launcher pytorch."
            )
            opt["num_gpu"] = 1
        # The CUDA prefetcher is safe only if each step synchronizes with the device.
        for dataset in opt["datasets"].values():
            dataset["prefetch_mode"] = None
        if opt["is_train"]:
            opt["logger"] = asdict(build_from_options(_LoggerOptions, opt.get("logger"), "logger"))
            defaults = {"save_img": False, "val_freq": opt["logger"]["save_checkpoint_freq"]}
        else:
            opt["datasets"].pop("train", None)  # a training file serves for testing too
            defaults = {"save_img": True}
        opt["val"] = defaults | {
            key: item for key, item in parse_block(opt.get("val"), "val").items() if item is not None
        }

    @classmethod
    def check(cls, opt: Mapping[str, Any]) -> None:
        """Raise the errors that the constructor would, without using a device or the logger. Sets `input_attack`."""
        build_validator(opt)
        network = builders.build_network(opt)
        check_rgb_channels(network.image_channels, "network_g")
        if initial_weights := builders.build_initial_weights_config(opt):
            weights.load_initial_weights(network, initial_weights)
            check_hold_out(opt, initial_weights.paths)
        for key, dataset in opt["datasets"].items():
            if dataset.get("mean") or dataset.get("std"):
                raise UserError(f"datasets.{key} has mean or std, but PDS and the networks work on [0, 1]: remove them")
            if dataset.get("scale", 1) != network.scale:
                raise UserError(f"scale is {dataset.get('scale', 1)} but the network's is {network.scale}: change one")
        if opt["is_train"]:
            weights.check_state_is_tensors(network)
            builders.build_batch_planner(opt)
            opt["datasets"]["train"]["input_attack"] = builders.build_objective(opt, network).attack_probability
            config = builders.build_training_config(opt)
            freeze_by_name(network, config.freeze)
            config.optim_g.create_optimizer(get_trainable_parameters(network))
            build_best_score_config(opt)

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.logger = get_root_logger()
        self.validator = build_validator(opt)
        self.net_g = builders.build_network(opt).to(self.device)
        parameter_count = sum(parameter.numel() for parameter in self.net_g.parameters())
        self.logger.info(f"Network: {opt['network_g']['type']}, with {parameter_count:,} parameters, on {self.device}.")
        self.initial_weights = builders.build_initial_weights_config(opt)
        if self.initial_weights:
            self.logger.info(weights.load_initial_weights(self.net_g, self.initial_weights))
        self.net_g_ema: Backbone | None = None
        self.best_tracker: BestScoreTracker | None = None
        if self.is_train:
            self._prepare_training(opt)

    def _prepare_training(self, opt: Mapping[str, Any]) -> None:
        self.config = builders.build_training_config(opt)
        self.planner = builders.build_batch_planner(opt)
        objective = builders.build_objective(opt, self.net_g)
        pass_count = self.config.total_iter * self.config.accumulation_steps
        tuning = choose_tuning(self.config.fast, self.device, bool(self.planner.crop_size), objective, pass_count)
        ddp_options = {"find_unused_parameters": opt.get("find_unused_parameters", False)} if opt["dist"] else None
        self.step = TrainingStep(objective, self.config, tuning, self.device, ddp_options, self.logger.info)
        self.optimizers.append(self.step.optimizer)
        self.net_g_ema = self.step.ema
        if self.net_g_ema is not None and self.initial_weights and opt["path"].get("resume_state"):
            weights.load_initial_weights(self.net_g_ema, replace(self.initial_weights, key="params_ema"))
        if best_score_config := build_best_score_config(opt):
            self.best_tracker = BestScoreTracker(best_score_config)
        self.shutdown_handler = ShutdownHandler(self.step.guard.streak, opt["dist"])
        self.iteration = self.last_saved_iteration = 0
        self.log_tensors: Outputs = {}
        self.preview_batch: Batch | None = None  # the last step's, until it has been logged
        self.data_records = collect_data_records(opt, self.initial_weights.paths if self.initial_weights else ())
        consistency = f"on ({', '.join(objective.consistency.active_terms)})" if objective.consistency else "off"
        self.logger.info(
            f"Consistency loss: {consistency}. "
            f"AMD: {'on' if objective.metric else 'off (no train.metric_opt)'}. "
            f"Input attack probability: {objective.attack_probability:g}. Step: {self.step.tuning}."
        )
        if self.config.accumulation_steps > 1:
            self.logger.info(f"Each iteration accumulates {self.config.accumulation_steps} micro-batches.")
        if self.step.frozen.names:
            trainable_count = sum(parameter.numel() for parameter in get_trainable_parameters(self.net_g))
            self.logger.info(f"train.freeze leaves {trainable_count:,} parameters trainable.")

    @property
    def checkpoints(self) -> CheckpointManager:
        return builders.build_checkpoint_manager(self.opt)

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        """Do nothing: each step computes its own learning rate."""

    def get_current_learning_rate(self) -> list[float]:
        return [self.config.compute_learning_rate(max(self.iteration, 1))]

    def feed_data(self, data: Mapping[str, Any]) -> None:
        self.data = data

    def optimize_parameters(self, current_iter: int) -> None:
        self._stop_if_requested()  # at this point the previous step has been logged, saved and validated
        self.shutdown_handler.install_handlers()
        self.iteration = current_iter
        seed_global_generators(self.opt.get("manual_seed") or 0, current_iter, self.opt.get("rank", 0), self.device)
        self.preview_batch = batch = self.planner(self.data, current_iter)
        self.log_tensors = self.step(batch, self.config.compute_learning_rate(current_iter))

    def _check_skip_streak(self, streak: int, iteration: int) -> None:
        if has_diverged(streak, self.config.total_iter):
            raise make_divergence_error(streak, iteration, self.checkpoints)

    def _stop_if_requested(self, wait: bool = False) -> None:
        status = self.shutdown_handler.poll(self.iteration, wait)
        self._check_skip_streak(status.streak, status.iteration)
        if status.signal:
            self.save(0, self.iteration)
            self.logger.info(f"Stopped and saved at iteration {self.iteration}. Continue with --auto_resume.")
            self.shutdown_handler.poll(self.iteration, wait=True)  # a launcher terminates all ranks once one has exited
            self.shutdown_handler.close()
            sys.exit(128 + status.signal)

    def get_current_log(self) -> dict[str, float]:
        skipped = self.step.guard.get_counts()["skipped"]
        values = compute_log_values(self.log_tensors, self.net_g, self.opt["dist"])
        return values | {"skipped": skipped} if skipped else values

    def validation(self, dataloader: Any, current_iter: int | str, tb_logger: Any, save_img: bool = False) -> None:
        if not self.is_train:
            self._run_validator(dataloader, current_iter, tb_logger, save_img)
            return
        with self.shutdown_handler.allow_interrupt():
            if not self.shutdown_handler.signal_number:  # at the end, the runner's iteration exceeds total_iter
                self._run_validator(dataloader, min(int(current_iter), self.config.total_iter), tb_logger, save_img)
        self._stop_if_requested(wait=True)

    def _run_validator(self, dataloader: Any, iteration: int | str, tb_logger: Any, save_img: bool) -> None:
        if self.opt.get("rank", 0) != 0:
            return
        network = self.net_g if self.net_g_ema is None else self.net_g_ema
        self.metric_results = self.validator(network, dataloader, iteration, tb_logger, save_img)
        if self.is_train and tb_logger and self.preview_batch:
            for tag, pixels in build_attack_previews(self.step.objective, self.preview_batch).items():
                tb_logger.add_image(tag, pixels, iteration, dataformats="HWC")
            self.preview_batch = None
        if self.best_tracker and dataloader.dataset.opt["name"] == self.best_tracker.config.dataset_name:
            self.best_tracker.update_best_score(self.metric_results, self.iteration, self._save_best_checkpoint)

    def _save_checkpoint(self, label: int | str, **metadata: Any) -> None:
        networks = {"params": self.net_g} | ({} if self.net_g_ema is None else {"params_ema": self.net_g_ema})
        network_options = parse_network_options(self.opt) | self.net_g.get_inferred_options()
        metadata = {"network": network_options, "training_data": self.data_records, **metadata}
        weights.save_checkpoint(networks, self.checkpoints.get_checkpoint_path(label), **metadata)

    def _save_best_checkpoint(self, record: dict[str, Any]) -> None:
        self._save_checkpoint("best", best=record)
        path = self.checkpoints.get_checkpoint_path("best")
        self.logger.info(f"That is the best {record['metric']} so far: saved {path.name}.")

    def save(self, epoch: int, current_iter: int) -> None:
        """Write the checkpoint, then the state that refers to it. An iteration of -1 is the end of training."""
        counts = self.step.guard.get_counts()
        self._check_skip_streak(counts["streak"], self.iteration)
        if self.opt.get("rank", 0) == 0:
            if self.iteration != self.last_saved_iteration:  # at the end too, so that a finished run can be extended
                self._save_resumable(max(epoch, 0), is_finite=not counts["streak"])
            if current_iter == -1:
                self._save_checkpoint("latest")
        if current_iter == -1:
            self.shutdown_handler.close()
            if counts["skipped"]:
                self.logger.warning(f"{counts['skipped']} of {self.iteration} steps were not finite, and were skipped.")

    def _save_resumable(self, epoch: int, is_finite: bool) -> None:
        self._save_checkpoint(self.iteration)
        content = state.capture_state(self.step, epoch, self.iteration, self.opt.get("manual_seed"))
        weights.save_atomically(content, self.checkpoints.get_state_path(self.iteration))
        # While steps are being skipped, the older checkpoints may be the only usable ones.
        if (keep_count := self.opt["logger"].get("keep_checkpoints")) and is_finite:
            self.checkpoints.prune_files(keep_count, self.iteration, fallback=self.last_saved_iteration)
        self.last_saved_iteration = self.iteration

    def resume_training(self, resume_state: Mapping[str, Any]) -> None:
        state.restore_state(self.step, resume_state)
        self.iteration = self.last_saved_iteration = resume_state["iter"]
        if self.best_tracker:
            self.best_tracker.load_best_score(self.checkpoints.get_checkpoint_path("best"))
            # Validation runs after the save, so it may have been interrupted.
            if self.iteration % self.opt["val"]["val_freq"] == 0:
                dataset_options = find_validation_dataset(self.opt)
                loader = build_dataloader(build_dataset(dataset_options), dataset_options)
                self.validation(loader, self.iteration, None)
