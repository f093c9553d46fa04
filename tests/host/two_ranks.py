"""The program of each rank in test_distributed.py: trains each option file, and injects a fault by run name."""

import math
import os
import signal
import sys
from pathlib import Path

import basicsr
import torch

from adllie_model.plugin.model import ADLLIEModel

RANK = int(os.environ["RANK"])
original_feed_data = ADLLIEModel.feed_data
last_step = {}


def feed_data(self, data):
    last_step.update(model=self, data=data)
    if RANK == 1 and self.iteration == 1:
        if self.opt["name"] == "infinite":  # under L1 the gradients stay finite, so rank 0 cannot detect it from them
            data["gt"] = torch.full_like(data["gt"], math.inf)
        elif self.opt["name"] == "signalled" and "resumed" not in self.opt:
            signal.raise_signal(signal.SIGTERM)
        elif self.opt["name"] == "failing":
            raise RuntimeError("rank 1 has failed")
    original_feed_data(self, data)


ADLLIEModel.feed_data = feed_data
for file in sys.argv[1:]:
    sys.argv[1:], exit_code = ["-opt", file, "--launcher", "pytorch", "--auto_resume"], 0
    try:
        basicsr.train.train_pipeline(os.getcwd())
    except SystemExit as error:
        exit_code = error.code
    model = last_step["model"]
    record = {"weights": dict(model.net_g.named_parameters()), "iteration": model.iteration, "exit_code": exit_code}
    torch.save(record | last_step["data"] | model.step.guard.get_counts(), f"{Path(file).stem}.{RANK}.pt")
torch.distributed.destroy_process_group()
