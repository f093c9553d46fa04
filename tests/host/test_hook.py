"""The start-up hook and the patches, mostly in fresh interpreters that do not import adllie explicitly."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml
from basicsr.utils.registry import Registry

from adllie_arch import RestormerPlus
from adllie_arch.errors import UserError
from adllie_model.host import registry, runner
from tests.conftest import ROOT, get_dataroots
from tests.host.processes import BASICSR_DIRECTORY, run_python


def test_hook_imports_three_modules_and_no_torch_and_can_be_disabled(tmp_path):
    program = "import sys; print(*sorted(name for name in sys.modules if name.startswith(('adllie', 'torch'))))"
    assert run_python("-c", program, cwd=tmp_path).stdout == "adllie_model adllie_model.host adllie_model.host.hook\n"
    assert run_python("-c", program, cwd=tmp_path, ADLLIE_HOOK="0").stdout == "\n"


def test_stock_script_of_bare_checkout_trains_under_ascii_locale(tmp_path, opt, pairs):
    shutil.copytree(BASICSR_DIRECTORY, tmp_path / "checkout/basicsr", ignore=shutil.ignore_patterns("version.py"))
    script = tmp_path / "checkout/basicsr/train.py"
    data_directory = shutil.copytree(pairs, tmp_path / "données")
    opt["path"]["experiments_root"], opt["logger"]["use_tb_logger"], opt["note"] = "夜景", True, "Prüfung"
    for dataset in opt["datasets"].values():
        dataset.update(get_dataroots(data_directory))
    (tmp_path / "a.yml").write_bytes(yaml.safe_dump(opt, allow_unicode=True).encode())
    environment = {"PYTHONPATH": f"{tmp_path / 'checkout'}:{ROOT}", "LC_ALL": "C", "PYTHONUTF8": "0"}
    result = run_python(script, "-opt", "a.yml", cwd=tmp_path, **environment)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert f"BasicSR is {script.parent}" in result.stderr
    assert "Prüfung" in next(tmp_path.glob("夜景/run/*.log")).read_text(encoding="utf-8")
    assert (tmp_path / "夜景/run/models/net_g_latest.pth").is_file()
    assert [path.name for path in (tmp_path / "checkout").iterdir()] == ["basicsr"]


def test_user_error_is_printed_in_one_line(run_pipeline, opt, caplog, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    opt["train"]["fats"] = False
    with pytest.raises(UserError) as error:
        run_pipeline(opt)
    caplog.clear()
    sys.excepthook(error.type, error.value, error.tb)
    assert caplog.messages == ["adllie: train.fats is not a known key: did you mean 'fast'?"]


def test_model_can_be_imported_before_basicsr_and_later_registration_wins(tmp_path):
    program = """
from adllie_model.plugin.model import ADLLIEModel
from basicsr.utils.registry import ARCH_REGISTRY, MODEL_REGISTRY
@ARCH_REGISTRY.register()
class Restormer: ...
print(MODEL_REGISTRY.get("ADLLIEModel") is ADLLIEModel, ARCH_REGISTRY.get("Restormer") is Restormer)
"""
    result = run_python("-c", program, cwd=tmp_path, ADLLIE_HOOK="0")
    assert result.stdout == "True True\n", result.stderr


def test_fork_without_registries_imports_silently_with_broken_torchvision(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError")
    (tmp_path / "basicsr").mkdir()
    (tmp_path / "basicsr/__init__.py").touch()
    result = run_python("-c", "import basicsr", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_run_without_adllie_classes_keeps_stock_output_directory(run_pipeline, opt):
    run_pipeline(opt)  # applies the patches
    del opt["train"]["consist_opt"]
    opt.update(model_type="SRModel", network_g={"type": "SRVGGNetCompact", "upscale": 1, "num_conv": 1}, name="stock")
    for dataset in opt["datasets"].values():
        dataset.update(type="PairedImageDataset", io_backend={"type": "disk"})
    run_pipeline(opt)
    assert Path("site-packages/experiments/stock/models/net_g_latest.pth").is_file()
    assert not list(Path().rglob("stock/resolved_options.yml"))


@pytest.mark.parametrize(
    ("files", "last_error_line"),
    [
        (None, "ModuleNotFoundError: No module named 'basicsr'\n"),
        ({"__init__.py": "raise OSError('libGL')"}, "OSError: libGL\n"),
        ({"train.py": ""}, ""),
    ],
    ids=["absent", "broken", "no __init__"],
)
def test_hook_does_not_change_import_of_unusable_basicsr(tmp_path, files, last_error_line):
    for name, text in (files or {}).items():
        (tmp_path / "basicsr").mkdir()
        (tmp_path / "basicsr" / name).write_text(text)
    program = "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]; import basicsr"
    results = [run_python("-c", program, cwd=tmp_path, ADLLIE_HOOK=hook_enabled) for hook_enabled in "01"]
    assert results[0].returncode == results[1].returncode == bool(last_error_line)
    assert [result.stderr.splitlines(keepends=True)[-1:] for result in results] == [
        last_error_line.splitlines(True)
    ] * 2


def test_fork_with_incompatible_registries_imports_with_one_warning(tmp_path):
    (tmp_path / "basicsr/utils").mkdir(parents=True)
    (tmp_path / "torchvision.py").touch()  # the real import takes seconds
    (tmp_path / "basicsr/utils/registry.py").touch()
    (tmp_path / "basicsr/__init__.py").write_text("import basicsr.utils.registry\nWORKS = True")
    result = run_python("-c", "import basicsr; print(basicsr.WORKS)", cwd=tmp_path)
    assert (result.stdout, result.stderr.count("adllie could not plug into BasicSR")) == ("True\n", 1)


def test_existing_registration_is_not_replaced(monkeypatch):
    arch_registry = Registry("arch")
    existing_class = arch_registry.register()(type("Restormer", (), {}))
    monkeypatch.setattr(registry, "COMPONENTS", {"ARCH_REGISTRY": registry.COMPONENTS["ARCH_REGISTRY"]})
    monkeypatch.setattr(registry.basicsr_registries, "ARCH_REGISTRY", arch_registry)
    registry.register_components()
    assert (arch_registry.get("Restormer"), arch_registry.get("RestormerPlus")) == (existing_class, RestormerPlus)


def test_name_that_other_projects_use_is_free_until_registered(monkeypatch):
    loss_registry, components = Registry("loss"), registry.COMPONENTS["LOSS_REGISTRY"]
    monkeypatch.setattr(registry, "COMPONENTS", {"LOSS_REGISTRY": components})
    monkeypatch.setattr(registry.basicsr_registries, "LOSS_REGISTRY", loss_registry)
    registry.register_components()
    assert set(loss_registry.keys()) == {"AMDLoss", "NoiseConsistencyLoss"}
    for name, keywords in (("SSIMLoss", {}), ("FFTLoss", {"suffix": "basicsr"}), ("AMDLoss", {})):
        assert loss_registry.get(name) is components[name]
        own_class = loss_registry.register(**keywords)(type(name, (), {}))
        assert loss_registry.get(name) is own_class


def test_build_shim_defines_version_in_locals(tmp_path):
    (tmp_path / "basicsr").mkdir()
    (tmp_path / "basicsr/version.py").write_text("__version__ = '1.4.2'")
    program = """
def get_version():
    exec(compile("", "basicsr/version.py", "exec"))
    return locals()["__version__"]
print(get_version())
"""
    result = run_python("-c", program, cwd=tmp_path, PYTHONPATH=str(ROOT / "adllie_model/host/build_shim"))
    assert result.stdout == "1.4.2\n", result.stderr


def test_parser_of_fork_is_not_patched(monkeypatch):
    def parse_options(file, is_train): ...

    monkeypatch.setattr(runner.basicsr_options, "parse_options", parse_options)
    runner.patch_runners()
    assert runner.basicsr_options.parse_options is parse_options
