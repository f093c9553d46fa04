"""The links, Python examples and generated references of README.md and docs/."""

import importlib
import inspect
import re
import runpy

import pytest

from adllie_model.options import convert_numeric_strings
from adllie_model.yaml_loading import load_yaml
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
        assert list_anchors(page.parent / target if target else page) >= {anchor} - {""}, f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("page", "marker", "expression"),
    [
        ("README.md", "enhanced", "enhanced"),
        ("docs/add-a-backbone.md", "class TinyPlus", "TinyPlus()(torch.rand(2, 3, 101, 150))"),
        ("docs/speed.md", "result", "result"),
        ("docs/networks.md", "@register_network", "plus(torch.rand(2, 3, 101, 150))"),
    ],
)
def test_example_runs(page, marker, expression):
    """Run the first Python block of `page` that contains `marker`."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    namespace = {}
    exec("import torch\n" + next(block for block in blocks if marker in block), namespace)
    assert eval(expression, namespace).shape == (2, 3, 101, 150)


def test_command_reference_has_flags_of_nested_commands():
    sections = {section.splitlines()[0]: section for section in REFERENCE["format_commands"]()}
    assert "--tiled" in sections["## adllie lmdb"]
    assert "--attacks" in sections["## adllie figure noise"]


@pytest.mark.parametrize("key_path", REFERENCE["BLOCKS"])
def test_key_reference_equals_imported_schema(key_path):
    module, class_name = REFERENCE["BLOCKS"][key_path]
    schema = getattr(importlib.import_module("adllie_model." + module[:-3].replace("/", ".")), class_name)
    parameters = inspect.signature(schema).parameters
    table = REFERENCE["format_block"](key_path, module, class_name)
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", table, re.MULTILINE)
    assert [key for key, _, _ in rows] == list(parameters)
    for key, default, meaning in rows:
        expected = parameters[key].default
        assert meaning, f"{class_name}.{key} needs a comment"
        assert (default == "required") == (expected is inspect.Parameter.empty)
        if default.startswith("`"):
            value = convert_numeric_strings(load_yaml(default.strip("`"), key))
            assert value == (list(expected) if isinstance(expected, tuple) else expected)


def test_key_reference_has_inherited_keys_of_losses():
    sections = {section.splitlines()[0]: section for section in REFERENCE["format_keys"]()}
    assert "`loss_weight` (`1.0`)" in sections["### FFTLoss"]
    assert "`layer_weights` (required)" in sections["### VGGLoss"]
