"""The program of each rank in test_distributed.py: trains each option file, and injects a fault by run name."""

import math
import os
import signal
import sys
from pathlib import Path

import basicsr
import torch
from torch import nn

from adllie_arch import register_network
from adllie_model.plugin import model as model_module
from adllie_model.plugin.model import ADLLIEModel
from adllie_model.runtime.acceleration import Tuning

original_feed_data = ADLLIEModel.feed_data
last_step = {}


def build_batch_norm_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))


def feed_data(self, data):
    last_step.update(model=self, data=data)
    if self.opt["rank"] == 1 and self.iteration == 1:
        if self.opt["name"] == "infinite":  # under L1 the gradients stay finite, so rank 0 cannot detect it from them
            data["gt"] = torch.full_like(data["gt"], math.inf)
        elif self.opt["name"] == "signalled" and "resumed" not in self.opt:
            signal.raise_signal(signal.SIGTERM)
        elif self.opt["name"] == "failing":
            raise RuntimeError("rank 1 has failed")
    if self.opt["rank"] == 1 and self.opt["name"] == "fallback":
        next(self.net_g.parameters()).register_hook(lambda gradient: fail_if_tuned(self.step))
    original_feed_data(self, data)


def fail_if_tuned(step):
    if step.tuning.channels_last:
        raise RuntimeError("no kernel for this layout")


def choose_tuning(*arguments):
    return Tuning(channels_last="fallback.yml" in sys.argv)


def train_rank(files, environment):
    """`environment` has the variables that a launcher sets."""
    os.environ.update(environment)
    rank = os.environ["RANK"]
    ADLLIEModel.feed_data, model_module.choose_tuning = feed_data, choose_tuning
    register_network(build_batch_norm_network, "BatchNormNet")
    for file in files:
        sys.argv[1:], exit_code = [f"--local-rank={rank}", "-opt", file, "--launcher", "pytorch", "--auto_resume"], 0
        try:
            basicsr.train.train_pipeline(os.getcwd())
        except SystemExit as error:
            exit_code = error.code
        model = last_step["model"]
        record = {"weights": dict(model.net_g.named_parameters()), "iteration": model.iteration, "exit_code": exit_code}
        record["tuning"] = str(model.step.tuning)
        torch.save(record | last_step["data"] | model.step.guard.get_counts(), f"{Path(file).stem}.{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train_rank(sys.argv[1:], {})
