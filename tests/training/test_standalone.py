"""The layers below plugin/ run without BasicSR."""

import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys

sys.modules["basicsr"] = None  # any import of it now raises
import torch

import adllie_arch, adllie_model.data.dataset, adllie_model.training as training
from adllie_model.losses import NoiseConsistencyLoss
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.objective import Objective
from adllie_model.training.config import OptimizerConfig, TrainingConfig
from adllie_model.training.objective import LossTerm
from adllie_model.training.retention import CheckpointManager
from adllie_model.training.step import TrainingStep
from adllie_model.training.weights import save_checkpoint
from pathlib import Path

for module in pkgutil.walk_packages(training.__path__, "adllie_model.training."):
    importlib.import_module(module.name)

torch.manual_seed(0)
network_config = {"type": "RetinexFormerPlus", "n_feat": 4, "num_blocks": [1, 1, 1]}
network = adllie_arch.build_network(network_config)
objective = Objective(network, {"l_pix": LossTerm(torch.nn.L1Loss())}, NoiseConsistencyLoss())
config = TrainingConfig(total_iter=5, optim_g=OptimizerConfig("Adam", lr=1e-2))
step = TrainingStep(objective, config, Tuning(), torch.device("cpu"))
reference = torch.rand(2, 3, 16, 16)
batch = BatchPlanner()({"lq": reference / 4, "gt": reference}, 1)
values = [step(batch, config.compute_learning_rate(iteration))["l_pix"] for iteration in range(1, 6)]
assert values[-1] < 0.8 * values[0], values

path = CheckpointManager(Path(sys.argv[1]), Path(sys.argv[1])).get_checkpoint_path(5)
save_checkpoint({"params": network}, path, network=network_config)
assert torch.equal(adllie_arch.load_network(path)(reference), network.eval()(reference))
"""


def test_network_trains_saves_and_loads_without_basicsr(tmp_path):
    result = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
