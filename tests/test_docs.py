"""The links and Python examples of README.md and docs/."""

import re

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
