"""The YAML loader of option files and command-line values. It constructs only plain data, within fixed limits."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from adllie_arch.errors import UserError

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 32  # this limit and the next count each alias as a copy of its anchor
MAX_NODE_COUNT = 100_000

# The values of these keys are names and paths, so 007, 1.10 and 2024_01_05 are not numbers.
TEXT_KEY_PATTERN = re.compile(
    r"name|suffix|dataroot_.*|(experiments|results)_root|pretrain_network.*|resume_state|meta_info_file|filename_tmpl"
    r"|testing_dir|project|resume_id"
)

_TAG_PREFIX = "tag:yaml.org,2002:"
_STRING_TAG, _INTEGER_TAG, _FLOAT_TAG, _MERGE_TAG = (_TAG_PREFIX + name for name in ("str", "int", "float", "merge"))
_ZERO_PADDED_PATTERN = re.compile(r"[-+]?0\d+")


def _make_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _retag_as_string(node: yaml.Node) -> yaml.ScalarNode:
    """Return a new node, because an alias may share this one."""
    return yaml.ScalarNode(_STRING_TAG, node.value, node.start_mark, node.end_mark)


def _check_keys(node: yaml.MappingNode) -> None:
    """Reject a malformed key, and one repeated with another value. A key may override one merged with `<<`."""
    first_entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _make_error("a key cannot be a list or a block: write a name, or quote it", key.start_mark)
        if not key.value.isprintable():  # indenting with no-break spaces moves a key to the top level
            raise _make_error(f"the key {key.value!r} has invisible characters: retype the line", key.start_mark)
        first_key, first_value = first_entries.setdefault(key.value, (key, value))
        is_equal = isinstance(value, yaml.ScalarNode) and (value.tag, value.value) == (
            first_value.tag,
            first_value.value,
        )
        if value is not first_value and not is_equal and key.tag != _MERGE_TAG:
            problem = f"duplicate key '{key.value}', first set on line {first_key.start_mark.line + 1}: remove one"
            raise _make_error(problem, key.start_mark)


def _preserve_text(key: yaml.Node, value: yaml.Node) -> tuple[yaml.Node, yaml.Node]:
    """Return a mapping entry whose key, and whose value if it is a name or a path, are read as written."""
    is_number = value.tag in (_INTEGER_TAG, _FLOAT_TAG) and TEXT_KEY_PATTERN.fullmatch(key.value)
    is_boolean_name = key.value == "name" and value.tag == _TAG_PREFIX + "bool"
    return (
        key if key.tag == _MERGE_TAG else _retag_as_string(key),
        _retag_as_string(value) if isinstance(value, yaml.ScalarNode) and (is_number or is_boolean_name) else value,
    )


class _OptionLoader(yaml.SafeLoader):
    yaml_constructors: ClassVar[dict[Any, Any]] = {}  # not inherited: other libraries add to SafeLoader's

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.depth = 0
        self.expanded_sizes: dict[yaml.Node, tuple[int, int]] = {}  # the node count and height of each complete node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Omit YAML 1.1's dates, and its base-60 and octal numbers."""
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if _ZERO_PADDED_PATTERN.fullmatch(value):
                return _INTEGER_TAG
            if ":" in value or tag == _TAG_PREFIX + "value" or tag == _TAG_PREFIX + "timestamp":
                return _STRING_TAG
        return tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self.depth += 1
        self._check_limits(1, self.depth, mark)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not is_alias:
            self._finish_node(node)
        elif node not in self.expanded_sizes:
            raise _make_error("an alias refers to a block that contains it: remove the alias", mark)
        node_count, height = self.expanded_sizes[node]
        self._check_limits(node_count, self.depth + height, mark)
        return node

    def _check_limits(self, node_count: int, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _make_error(f"nesting exceeds the limit of {MAX_DEPTH} levels: flatten it", mark)
        if node_count > MAX_NODE_COUNT:
            raise _make_error(f"the content exceeds the limit of {MAX_NODE_COUNT:,} values: use fewer aliases", mark)

    def _finish_node(self, node: yaml.Node) -> None:
        children: list[yaml.Node] = []
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            children = [child for entry in node.value for child in entry]
            node.value = [_preserve_text(key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
            for child in children[1:]:
                if child.tag == _INTEGER_TAG and re.fullmatch(r"0\d\d", str(child.value)):
                    problem = f"the list item {child.value} is ambiguous: remove thousands separators and leading zeros"
                    raise _make_error(problem, child.start_mark)
        sizes = [self.expanded_sizes[child] for child in children]
        self.expanded_sizes[node] = (
            1 + sum(node_count for node_count, _ in sizes),
            1 + max((height for _, height in sizes), default=0),
        )

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        tag = node.tag.replace(_TAG_PREFIX, "!!")
        if node.tag not in self.yaml_constructors:
            raise _make_error(f"the tag {tag} is not supported: write a number, text, list or block", node.start_mark)
        try:
            return super().construct_object(node, deep=True)
        except (ValueError, LookupError, TypeError):  # PyYAML's constructors do not validate their input
            raise _make_error(f"the value is not a valid {tag}: correct it", node.start_mark) from None

    def construct_integer(self, node: Any) -> int:
        return int(node.value) if _ZERO_PADDED_PATTERN.fullmatch(node.value) else self.construct_yaml_int(node)

    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node))

    def construct_ordered_dict(self, node: Any) -> dict[str, Any]:
        """Read what `yaml.dump` writes for BasicSR's `opt`: the arguments of a call to OrderedDict."""
        return {str(key): value for pairs in self.construct_sequence(node) for key, value in pairs}


for _name in ("null", "bool", "float", "str", "seq", "map"):
    _OptionLoader.add_constructor(_TAG_PREFIX + _name, yaml.SafeLoader.yaml_constructors[_TAG_PREFIX + _name])
_OptionLoader.add_constructor(_INTEGER_TAG, _OptionLoader.construct_integer)
_OptionLoader.add_constructor(_TAG_PREFIX + "python/tuple", _OptionLoader.construct_tuple)
_OptionLoader.add_constructor(
    _TAG_PREFIX + "python/object/apply:collections.OrderedDict", _OptionLoader.construct_ordered_dict
)


def load_yaml(content: str | bytes, source: object) -> Any:
    """Parse one document. `source` names its origin in the UserError that invalid content raises."""
    try:
        return yaml.load(content, _OptionLoader)
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            problem = f"has the control character U+{error.character:04X} at offset {error.position}: remove it, or"
        else:
            problem = f"is not valid {error.encoding.upper()} at byte {error.position}:"
        raise UserError(f"{source} {problem} save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        if type(error) is yaml.MarkedYAMLError and error.problem_mark:
            raise UserError(f"{source}, line {error.problem_mark.line + 1}: {error.problem}") from None
        details = re.sub(r'\s*in "<.*?>", (line \d+, column \d+):\n.*\n *\^', r" at \1", str(error))
        remedy = "indent with spaces, not tabs" if "'\\t'" in details else "correct the indentation or the quoting"
        raise UserError(f"{source} is not valid YAML ({' '.join(details.split())}): {remedy}") from None


def load_yaml_file(path: Path) -> Any:
    """Parse a file in UTF-8, or in UTF-16 with a byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 1024} KiB: pass an option file")
    return load_yaml(content, path)
