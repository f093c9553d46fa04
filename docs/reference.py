"""An MkDocs hook that fills commands.md from the argument parsers, and keys.md from the option schemas.

The schemas are parsed, not imported, as importing them would load torch. A key's description is its field's comment.
"""

import argparse
import ast
import html
import re
from pathlib import Path

from adllie import cli

PACKAGE = Path(__file__).parents[1] / "adllie_model"
BLOCKS = {  # the module and the dataclass of each block
    "datasets.*": ("data/options.py", "DatasetOptions"),
    "datasets.train.sources.*": ("data/options.py", "SourceOptions"),
    "datasets.*.pds": ("pds/sampling.py", "PDS"),
    "datasets.*.pds.output": ("pds/output_stage.py", "OutputStage"),
    "datasets.*.pds.scene": ("pds/scene.py", "Scene"),
    "train": ("training/config.py", "TrainingConfig"),
    "train.mixing_augs": ("training/config.py", "MixingConfig"),
    "val": ("evaluation/validator.py", "ValidationOptions"),
    "logger": ("plugin/model.py", "_LoggerOptions"),
}
HELP_WIDTH = 100


def format_subcommands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=HELP_WIDTH)
                yield f"## {command.prog}\n\n```text\n{command.format_help()}```"
                yield from format_subcommands(command)


def format_commands():
    return format_subcommands(cli._build_parser([name for group in cli._COMMAND_GROUPS.values() for name in group]))


def parse_definitions(*paths):
    """Return the top-level classes, functions and assigned values of these modules, by name."""
    definitions = {}
    for node in (node for path in paths for node in ast.parse(path.read_text("utf-8")).body):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            definitions[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node.value
    return definitions


def list_fields(definition):
    return [node for node in definition.body if isinstance(node, ast.AnnAssign)]


def list_defaults(definition, definitions):
    """Return the default of each keyword of a function, a dataclass or a class. A required one has None."""
    if isinstance(definition, ast.FunctionDef):
        names, defaults = [argument.arg for argument in definition.args.args], definition.args.defaults
        keywords = zip(names, [None] * (len(names) - len(defaults)) + defaults, strict=True)
        return {name: default for name, default in keywords if name != "self"}
    if definition.decorator_list:
        return {node.target.id: node.value for node in list_fields(definition)}
    constructor = next((node for node in definition.body if getattr(node, "name", "") == "__init__"), None)
    return list_defaults(constructor or definitions[ast.unparse(definition.bases[0])], definitions)


def format_default(node):
    """Return a literal in YAML's spelling. A computed default is left to the description."""
    if node is None:
        return "required"
    try:
        text = repr(ast.literal_eval(node))
    except ValueError:
        return ""
    for python_text, yaml_text in {
        "(": "[",
        ",)": "]",
        ")": "]",
        "None": "~",
        "True": "true",
        "False": "false",
    }.items():
        text = text.replace(python_text, yaml_text)
    return f"`{text}`"


def format_docstring(definition):
    return html.escape(ast.get_docstring(definition) or "", quote=False)


def format_block(key_path, module, class_name):
    """A field without a comment of its own takes the comment above its group of fields."""
    definition = parse_definitions(PACKAGE / module)[class_name]
    lines = (PACKAGE / module).read_text("utf-8").splitlines()
    rows, group_comment = [], ""
    for node in list_fields(definition):
        if (previous_line := lines[node.lineno - 2].strip()).startswith("# "):
            group_comment = previous_line[2:]
        comment = lines[node.end_lineno - 1][node.end_col_offset :].strip("# ") or group_comment
        meaning = html.escape(re.sub(r"\bNone\b", "`~`", comment), quote=False)
        rows.append(f"| `{node.target.id}` | {format_default(node.value)} | {meaning} |")
    table = "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])
    return f"## `{key_path}`\n\n{format_docstring(definition)}\n\n{table}"


def format_type(type_name, definition, definitions):
    defaults = list_defaults(definition, definitions)
    keys = ", ".join(f"`{name}` ({format_default(node)})".removesuffix(" ()") for name, node in defaults.items())
    return f"### {type_name}\n\n{format_docstring(definition)}\n\nKeys: {keys or 'none'}."


def format_keys():
    for key_path, source in BLOCKS.items():
        yield format_block(key_path, *source)
    yield "## Types of `train.scheduler`"
    schedules = parse_definitions(PACKAGE / "training/schedule.py")
    for name, factory in zip(schedules["SCHEDULES"].keys, schedules["SCHEDULES"].values, strict=True):
        yield format_type(name.value, schedules[factory.id], schedules)
    yield "## Types of `train.*_opt`"
    losses = parse_definitions(*PACKAGE.glob("losses/*.py"))
    for name in ast.literal_eval(losses["__all__"]):
        yield format_type(name, losses[name], losses)


def on_page_markdown(markdown, page, **_):
    """MkDocs calls this with the source of each page."""
    format_sections = {"commands.md": format_commands, "keys.md": format_keys}.get(page.file.src_uri, tuple)
    return "\n\n".join([markdown, *format_sections()])
