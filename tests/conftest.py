import contextlib
import gc
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import settings

from adllie import console
from adllie_arch import registry, user_modules
from adllie_model.image_io.images import write_image
from adllie_model.losses import vgg

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
# The smallest RetinexFormer in which every parameter gets a gradient. A step's time follows its number of layers.
TINY_RETINEXFORMER = {"n_feat": 4, "num_blocks": [0, 0, 1]}
THIN_VGG_WIDTHS = (8,) * 5


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported libraries from garbage collection, where each full pass over them takes half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def seed_rng_and_disable_downloads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def thin_vgg_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vgg")
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setattr(vgg, "WIDTHS", THIN_VGG_WIDTHS)
        torch.manual_seed(0)
        for network in vgg.DEPTHS:
            layers = torch.nn.Sequential(*vgg.build_vgg_layers(network).values())
            for layer in layers:
                if isinstance(layer, torch.nn.Conv2d):
                    torch.nn.init.kaiming_normal_(layer.weight)
            safetensors.torch.save_file(layers.state_dict(prefix="features."), directory / f"{network}.safetensors")
    return directory


@pytest.fixture
def vgg_files(thin_vgg_directory, monkeypatch):
    """Reduce VGG to eight channels. Returns the paths of random weights, with the keys of the Hugging Face files."""
    monkeypatch.setattr(vgg, "WIDTHS", THIN_VGG_WIDTHS)
    return {network: str(thin_vgg_directory / f"{network}.safetensors") for network in vgg.DEPTHS}


def write_pairs(root, names, size=(40, 48), input_offset=0):
    """Write smooth images to root/high, and the same at a quarter of the brightness to root/low."""
    for seed, name in enumerate(names):
        coarse = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
        smooth = torch.nn.functional.interpolate(coarse, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
        low = (10 + 50 * smooth).astype(np.uint8, order="C")
        write_image(root / "low" / name, low + input_offset)
        write_image(root / "high" / name, 4 * low)
    return root


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), [f"{index}.png" for index in range(6)])


@pytest.fixture(scope="session")
def validation_pairs(tmp_path_factory):
    """The references of `pairs`, with inputs that are not training images."""
    names = [f"{index}.png" for index in range(6)]
    return write_pairs(tmp_path_factory.mktemp("validation_pairs"), names, input_offset=1)


def get_dataroots(directory):
    return {"dataroot_lq": str(directory / "low"), "dataroot_gt": str(directory / "high")}


@pytest.fixture
def opt(pairs, validation_pairs):
    """The options of a small training run."""
    dataset = {"name": "toy", "type": "PDSPairedDataset", **get_dataroots(pairs)}
    loader_options = {
        "gt_size": 16,
        "use_hflip": True,
        "use_rot": True,
        "batch_size_per_gpu": 2,
        "num_worker_per_gpu": 0,
    }
    return {
        "name": "run",
        "model_type": "ADLLIEModel",
        "scale": 1,
        "num_gpu": 0,
        "manual_seed": 1,
        "datasets": {"train": dataset | loader_options, "val": dataset | get_dataroots(validation_pairs)},
        "network_g": {"type": "RetinexFormerPlus", **TINY_RETINEXFORMER},
        "path": {},
        "train": {
            "total_iter": 4,
            "optim_g": {"type": "Adam", "lr": 1e-3},
            "scheduler": {"type": "MultiStepLR", "milestones": [3], "gamma": 0.5},
            "pixel_opt": {"type": "L1Loss"},
            "consist_opt": {"type": "NoiseConsistencyLoss"},
        },
        "val": {"val_freq": 100, "save_img": False, "metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 0}}},
        "logger": {"print_freq": 1, "save_checkpoint_freq": 100, "use_tb_logger": False},
    }


def write_options(opt, directory):
    (directory / "options.yml").write_text(yaml.safe_dump(opt, sort_keys=False))
    return str(directory / "options.yml")


@pytest.fixture
def run_pipeline(tmp_path, monkeypatch):
    """A function that calls a BasicSR runner in this process, in an empty directory, and returns its log lines."""
    import basicsr.utils.logger

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    logger = logging.getLogger("basicsr")

    def call_runner(opt, *arguments, runner="train"):
        for handler in logger.handlers:
            handler.close()
        lines = []
        collector = logging.Handler()
        collector.emit = lambda record: lines.append(record.getMessage())
        logger.handlers[:] = [collector]
        basicsr.utils.logger.initialized_logger.clear()
        monkeypatch.setattr(sys, "argv", [runner, "-opt", write_options(opt, tmp_path), *arguments])
        with contextlib.redirect_stdout(None), console.show_logs():
            getattr(sys.modules[f"basicsr.{runner}"], f"{runner}_pipeline")(str(tmp_path / "site-packages"))
        return lines

    return call_runner


def get_logged_values(lines, name):
    """Return the values that were logged under `name`."""
    return [
        float(line.split(f" {name}: ")[1].split()[0]) for line in lines if f" {name}: " in line and "[\n" not in line
    ]


def load_checkpoint(label="latest", name="run"):
    return torch.load(f"experiments/{name}/models/net_g_{label}.pth", weights_only=True)


@pytest.fixture
def isolated_imports(monkeypatch, tmp_path):
    """Undo the test's registrations, and its imports of files in `tmp_path`."""
    monkeypatch.setattr(registry, "_user_factories", {})
    monkeypatch.setattr(user_modules, "_imported_modules", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    known_names = set(sys.modules)
    yield
    for name in sys.modules.keys() - known_names:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
