"""`imports`, `--import` and entry points, and the names of shipped option files and weights."""

import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from adllie_arch import FourLLIE, build_network, load_network, registry, user_modules
from adllie_arch.errors import UserError
from adllie_arch.loading import get_network_config
from adllie_arch.user_modules import import_user_modules
from adllie_model.option_files import find_option_file, resolve_imports
from adllie_model.plugin import builders
from tests.conftest import ROOT, get_logged_values, load_checkpoint
from tests.photos.conftest import get_error_lines, run_cli

pytestmark = pytest.mark.usefixtures("isolated_imports")

SOURCE = """
from torch import nn
from adllie_arch import register_network

@register_network
class OwnNet(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1))

    def forward(self, image):
        result = super().forward(image)
        return [result[..., ::2, ::2], result]
"""


@pytest.fixture
def network_file(tmp_path):
    (tmp_path / "code").mkdir()
    (path := tmp_path / "code" / "own_net.py").write_text(SOURCE)
    return path


def test_imported_network_trains_and_its_checkpoint_requires_import(run_pipeline, opt, network_file, pairs, capsys):
    opt["imports"] = ["code/own_net.py"]
    opt["network_g"] = {"type": "Defended", "network": {"type": "OwnNet", "width": 5}, "sites": "0"}
    opt["train"]["pixel_opt"]["output"] = ["image", "output_0"]
    lines = run_pipeline(opt)
    assert len(get_logged_values(lines, "l_pix")) == 4 and any(str(network_file) in line for line in lines)
    assert f"Importing {network_file}" in capsys.readouterr().err
    assert load_checkpoint()["adllie"]["imports"] == ["own_net.py"]

    registry._user_factories.clear()
    user_modules._imported_modules.clear()
    del sys.modules["own_net"]
    command = "enhance", pairs / "low" / "0.png", "-o", "out", "--weights", "experiments/run/models/net_g_latest.pth"
    assert "trained with --import own_net.py" in get_error_lines(capsys, *command)[-1]
    assert "own_net" not in sys.modules  # although it is on sys.path
    run_cli(*command, "--import", "own_net")
    assert Path("out/0.png").is_file()


def test_variant_with_built_in_keys_is_not_detected_and_its_hint_is_filtered(tmp_path):
    metadata = {"network": {"type": "Variant"}, "imports": ["variant.py", "x; rm -r ~", 3]}
    torch.save({"params": FourLLIE(4).state_dict(), "adllie": metadata}, tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"trained with --import variant\.py$"):
        load_network(tmp_path / "w.pth")


def test_file_runs_once_imports_siblings_and_shadows_nothing(network_file, capsys):
    network_file.write_text(SOURCE + "print('executed')")
    (clashing_file := network_file.with_name("random.py")).write_text("import own_net")
    import_user_modules([str(clashing_file), str(network_file), str(network_file), "own_net"])
    assert capsys.readouterr().out == "executed\n" and sys.modules["random"] is random
    assert build_network({"type": "OwnNet"}).is_third_party


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("absent.py", "", "there is no file absent.py"),
        ("absent.module", "", "there is no module 'absent.module'"),
        ("os; print(1)", "", "give a module name or the path of a .py file"),
        ("broken.py", "\n1 / 0", r"ZeroDivisionError: division by zero at .*broken\.py:2"),
        ("broken", "import absent", "No module named 'absent' at"),
        ("broken.py", "def (", r"SyntaxError.*line 1"),
    ],
)
def test_failed_import_is_one_line(tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text(source)
    with pytest.raises(UserError, match=rf"^[^\n]*{message}[^\n]*$"):
        import_user_modules([name])


def test_imports_resolve_beside_the_option_file_first(network_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document, option_path = {"imports": ["own_net.py", "other.py", "a.b"]}, network_file.with_name("a.yml")
    assert resolve_imports(document, option_path) == [str(network_file), str(tmp_path / "other.py"), "a.b"]
    with pytest.raises(UserError, match="write a list"):
        resolve_imports({"imports": {"a": 1}}, option_path)


def test_entry_points_register_networks_and_a_broken_one_only_warns(network_file, monkeypatch):
    network_file.write_text(SOURCE.replace("@register_network", ""))
    (metadata_directory := network_file.with_name("own-1.dist-info")).mkdir()
    (metadata_directory / "METADATA").write_text("Name: own\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[adllie.networks]\nA = absent:A\nNamed = own_net:OwnNet\n")
    monkeypatch.syspath_prepend(network_file.parent)
    monkeypatch.setattr(registry, "_has_loaded_entry_points", False)
    with pytest.warns(UserWarning, match="absent:A"):
        assert build_network({"type": "Named", "width": 7}).network[0].out_channels == 7


def test_shipped_option_file_is_found_unless_a_local_one_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LOLBlur/test_FDN", "LOLBlur/test_FDN.yml", "options/LOLBlur/test_FDN.yml"):
        assert find_option_file(name) == ROOT / "options" / "LOLBlur" / "test_FDN.yml"
    Path("train_lol.yml").touch()
    for name in ("train_lol.yml", "mine/test_FDN.yml", "../pyproject.toml"):
        assert find_option_file(name) == Path(name)


@pytest.mark.parametrize("model_type", ["ADLLIEModel", "SRModel"])
def test_option_file_takes_packaged_weights_by_name(run_pipeline, opt, model_type):
    opt |= {"model_type": model_type, "network_g": get_network_config(load_network("lol"))}
    opt["path"]["pretrain_network_g"], opt["train"] = "lol", {}
    assert any("# psnr" in line for line in run_pipeline(opt, runner="test"))


@pytest.mark.parametrize("source", ["from .layers import Block", "from own_models.layers import Block"])
def test_file_inside_a_package_gets_its_module_name_as_the_remedy(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_models").mkdir()
    (tmp_path / "own_models" / "packaged_net.py").write_text(source)
    with pytest.raises(UserError, match=r"pass its module name, own_models\.packaged_net$"):
        import_user_modules(["own_models/packaged_net.py"])


def write_gain_network(path, expression, imports=""):
    """Write a network that is named after the file's directory, and its checkpoint beside it."""
    path.parent.mkdir(exist_ok=True)
    name = path.parent.name
    path.write_text(
        f"import torch, adllie_arch\n{imports}\n@adllie_arch.register_network\nclass {name}(torch.nn.PReLU):\n"
        f"    def forward(self, image):\n        return {expression}\n"
    )
    checkpoint = {"params": {"weight": torch.ones(1)}, "adllie": {"network": {"type": name}}}
    torch.save(checkpoint, path.with_suffix(".pth"))
    return "--import", path, "--weights", path.with_suffix(".pth")


@pytest.mark.parametrize("sibling", ["blocks.py", "blocks/__init__.py"])
def test_sibling_that_another_directory_shadows_is_refused(tmp_path, sibling):
    first, second = (tmp_path / name / "net.py" for name in ("First", "Second"))
    for path, sibling_path in ((first, first.with_name("blocks.py")), (second, second.parent / sibling)):
        write_gain_network(path, "blocks.GAIN * image", "import blocks")
        sibling_path.parent.mkdir(exist_ok=True)
        sibling_path.write_text("GAIN = 2")
    with pytest.raises(UserError, match=rf"Second/{sibling}, but Python would load .*First/blocks\.py"):
        import_user_modules([str(first), str(second)])
    write_gain_network(second, "5 * image")  # an unused sibling is no conflict
    import_user_modules([str(second)])
    assert [build_network({"type": name})(torch.ones(1, 3, 4, 4)).mean() for name in ("First", "Second")] == [2, 5]


def test_result_is_not_up_to_date_after_an_imported_sibling_changes(tmp_path, pairs, capsys):
    arguments = write_gain_network(tmp_path / "Net" / "net.py", "blocks.GAIN * image", "import blocks")
    (tmp_path / "Net" / "blocks.py").write_text("GAIN = 2")
    command = "enhance", pairs / "low" / "0.png", "-o", tmp_path / "out", *arguments
    run_cli(*command)
    run_cli(*command)
    (tmp_path / "Net" / "blocks.py").write_text("GAIN = 5")
    assert "--overwrite" in "".join(get_error_lines(capsys, *command))


def test_hint_for_several_outputs_selects_one(tmp_path, pairs, capsys):
    arguments = write_gain_network(tmp_path / "Net" / "net.py", "0 * image, 4 * image")
    command = "enhance", pairs / "low" / "0.png", "-o", tmp_path, "--overwrite", *arguments
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        run_cli(*command)
        assert "--set main_output=" in capsys.readouterr().err
        run_cli(*command, "--set", "main_output=1")
        assert "main_output" not in capsys.readouterr().err
    np.testing.assert_array_equal(*(Image.open(directory / "0.png") for directory in (tmp_path, pairs / "high")))


def test_main_output_is_an_option_of_any_wrapped_network(network_file):
    import_user_modules([str(network_file)])
    for block in ({"type": "OwnNet"}, {"type": "Defended", "network": {"type": "OwnNet"}, "sites": "0"}):
        with pytest.raises(UserError, match="no output 2: choose from 0, 1"):
            builders.build_network({"network_g": block | {"main_output": 2}})
    with pytest.raises(UserError, match="omit main_output"):
        build_network({"type": "FourLLIE", "main_output": 0})
