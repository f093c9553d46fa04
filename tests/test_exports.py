"""The names that `adllie` exports."""

import pkgutil
import re
import subprocess
import sys

import adllie
import adllie_arch
from tests.conftest import ROOT


def test_every_documented_name_is_exported():
    paths = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert len(paths) > 40
    for path in paths:
        assert getattr(adllie, path.rpartition(".")[2]) is pkgutil.resolve_name(path), path


def test_type_checkers_see_every_export():
    imports = re.findall(r"from (\S+) import (\w+) as", (ROOT / "adllie/__init__.py").read_text())
    expected = {name: pkgutil.resolve_name(f"{module}:{name}") for module, name in imports}
    expected |= {name: getattr(adllie_arch, name) for name in adllie_arch.__all__}
    assert {name: getattr(adllie, name) for name in adllie.__all__} == expected


def test_version_and_error_class_load_no_torch():
    script = "import sys; from adllie import UserError, __version__; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
