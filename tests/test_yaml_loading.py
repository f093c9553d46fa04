"""The values, tags and limits of the YAML loader."""

from collections import OrderedDict

import pytest
import yaml

from adllie_arch.errors import UserError
from adllie_model.yaml_loading import MAX_DEPTH, MAX_FILE_BYTES, load_yaml, load_yaml_file


def create_alias_chain(level_count, template):
    """Return a document in which each level is `template`, with ALIAS standing for the previous level."""
    lines = [f"k{level}: &k{level} {template.replace('ALIAS', f'*k{level - 1}')}" for level in range(1, level_count)]
    return "\n".join(["k0: &k0 {a: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: !!float 2e-4", {"a": 2e-4}),
        ("a: !!python/tuple [1, 2]", {"a": (1, 2)}),
        ("a: [0x10, 1_000]\nb: 010\nc: 09", {"a": [16, 1000], "b": 10, "c": 9}),
        ("a: 12:30\nb: 2024-13-01\n1: =", {"a": "12:30", "b": "2024-13-01", "1": "="}),
        ("name: no\nsuffix: 1.10", {"name": "no", "suffix": "1.10"}),
        ("dataroot_lq: 2024_01_05\ndataroot_gt: ~", {"dataroot_lq": "2024_01_05", "dataroot_gt": None}),
        ("a: &a 007\nname: *a", {"a": 7, "name": "007"}),
        ("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}", {"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 2}}),
        ("a: 1\na: 1", {"a": 1}),
        (yaml.dump(OrderedDict(a=OrderedDict(b=(1, 2)), c=OrderedDict())), {"a": {"b": (1, 2)}, "c": {}}),
    ],
)
def test_document_is_read(text, expected):
    assert load_yaml(text, "a.yml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\n'a': 3", "line 3: duplicate key 'a', first set on line 1"),
        ("a:\n  b: {c: 1}\n  b: {d: 1}", "line 3: duplicate key 'b'"),
        ("a: [{b: 1, b: 2}]", "duplicate key 'b'"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag !!python/object/apply:os.getcwd is not supported"),
        ("a: !!python/name:os.getcwd", "is not supported"),
        ("a: !include b.yml", "the tag !include is not supported"),
        ("a: !!float one", "not a valid !!float"),
        ("a: !!bool 2", "not a valid !!bool"),
        ("a: [25,000, 50,000]", "thousands separators"),
        ("a:\n\xa0\xa0b: 1", "line 2: .* invisible characters"),
        ("a: {{b}}", "a key cannot be a list or a block"),
        ("a: &a [*a]", "refers to a block that contains it"),
        ("a: &a {<<: *a}", "refers to a block that contains it"),
        ("[" * 5000, "32 levels"),
        (create_alias_chain(40, "[ALIAS]"), "32 levels"),
        (create_alias_chain(12, f"[{'ALIAS, ' * 10}]"), "100,000 values"),
        (create_alias_chain(12, f"{{<<: [{'ALIAS, ' * 10}]}}"), "100,000 values"),
        ("a:\n\tb: 1", "line 2.*indent with spaces"),
        ("a: é".encode("latin-1"), "not valid UTF-8"),
        ("a: 1".encode("utf-16-le"), "U\\+0000.*save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_document_is_reported_in_one_line(text, message):
    with pytest.raises(UserError, match=rf"^a\.yml.*{message}.*\Z"):
        load_yaml(text, "a.yml")


def test_document_at_depth_limit_is_read():
    text = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert str(load_yaml(text, "a.yml")) == text


def test_oversized_file_is_rejected(tmp_path):
    (tmp_path / "a.yml").write_text("#" * (MAX_FILE_BYTES + 1))
    with pytest.raises(UserError, match="256 KiB"):
        load_yaml_file(tmp_path / "a.yml")
