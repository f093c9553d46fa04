import numpy as np
import pytest
import torch
from PIL import Image

from adllie.cli import main
from adllie.photos.manifest import MANIFEST_NAME
from adllie_arch import RetinexFormer
from tests.conftest import TINY_RETINEXFORMER


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def get_error_lines(capsys, *arguments):
    """Return the error lines of a command that must fail."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert exit_info.value.code
    return capsys.readouterr().err.splitlines() + [exit_info.value.code] * isinstance(exit_info.value.code, str)


def make_dark_image(height=18, width=26, channels=3, dtype=np.uint8):
    """Return a smooth image below a quarter of white, which every flip or channel swap changes."""
    rows, columns = np.mgrid[:height, :width]
    planes = [0.04 + 0.03 * channel + 0.06 * rows / height + 0.03 * columns / width for channel in range(channels)]
    values = np.dstack(planes) if channels > 1 else planes[0]
    return values.astype(dtype) if np.dtype(dtype).kind == "f" else (values * np.iinfo(dtype).max).astype(dtype)


def write_photos(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_dark_image()).save(directory / name, "PNG")


def read_files(directory):
    """Return the content of each file but the manifests."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def build_gain_network(gain):
    """Return a real network whose weights make it multiply its input by `gain`."""
    network = RetinexFormer(**TINY_RETINEXFORMER).requires_grad_(False)
    stage = network.body[0]
    stage.estimator.conv2.weight.zero_()
    stage.estimator.conv2.bias.fill_(gain - 1)
    stage.denoiser.mapping.weight.zero_()
    return network


@pytest.fixture(scope="session")
def triple(tmp_path_factory):
    """A checkpoint in upstream's format, of a network that triples its input."""
    path = tmp_path_factory.mktemp("weights") / "triple.pth"
    torch.save({"params": build_gain_network(3).state_dict()}, path)
    return path


@pytest.fixture
def enhanced(tmp_path, triple):
    def enhance_file(path, *arguments):
        run_cli("enhance", path, "-o", tmp_path / "out", "--weights", triple, *arguments)
        return tmp_path / "out" / path.name

    return enhance_file
