"""Formats a table as Markdown or LaTeX. Names and notes are escaped, so that they render as text."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from adllie_model.evaluation.score_files import escape_text

# An underscore between two letters or digits is not emphasis. The last two branches would start a nested block.
_MARKDOWN_PATTERN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#]|(?<=\d)[.)](?= )")
_MARKDOWN_ENTITIES = {"<": "&lt;", "&": "&amp;", "~": "&#126;", "$": "&#36;"}  # Python-Markdown has no escape for them
_LATEX_REPLACEMENTS = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: "{" + character + "}" for character in "[*`"}  # the preceding \\ would take [ or * as an argument
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


class Column(NamedTuple):
    header: str
    cells: Sequence[str]
    bold_flags: Sequence[bool] = ()
    is_numeric: bool = True  # else the cells are a user's text


def escape_markdown(text: str) -> str:
    return _MARKDOWN_PATTERN.sub(lambda match: _MARKDOWN_ENTITIES.get(match[0], "\\" + match[0]), escape_text(text))


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", escape_text(text).translate(_LATEX_REPLACEMENTS))


def _format_latex_number(text: str) -> str:
    return re.sub(r"(?<!\S)[-+](?=\d)|(?<=\[)[-+]", r"$\g<0>$", text.replace("+-", r"$\pm$"))


def _render_rows(
    columns: Sequence[Column], escape: Callable[[str], str], format_number: Callable[[str], str], bold_template: str
) -> list[tuple[str, ...]]:
    """Return the header and the rows, padded to each column's width."""
    rendered_columns = []
    for header, cells, bold_flags, is_numeric in columns:
        render, justify = (format_number, str.rjust) if is_numeric else (escape, str.ljust)
        templates = [bold_template if is_bold else "%s" for is_bold in bold_flags or [False] * len(cells)]
        texts = [escape(header), *(template % render(cell) for template, cell in zip(templates, cells, strict=True))]
        width = max(3, *map(len, texts))
        rendered_columns.append([justify(text, width) for text in texts])
    return list(zip(*rendered_columns, strict=True))


def format_markdown(columns: Sequence[Column], notes: Sequence[str]) -> str:
    header, *rows = _render_rows(columns, escape_markdown, str, "**%s**")
    separator = ["-" * (len(text) - 1) + "-:"[column.is_numeric] for text, column in zip(header, columns, strict=True)]
    lines = [f"| {' | '.join(row)} |" for row in (header, separator, *rows)]
    return "\n".join([*lines, "", *(f"- {escape_markdown(note)}" for note in notes), ""])


def format_latex(columns: Sequence[Column], notes: Sequence[str]) -> str:
    """Return a `tabular`, which needs the booktabs package, and the notes as a paragraph."""
    header, *rows = (
        " & ".join(row) + r" \\" for row in _render_rows(columns, _escape_latex, _format_latex_number, r"\textbf{%s}")
    )
    alignments = "".join("lr"[column.is_numeric] for column in columns)
    table = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    note_lines = (_escape_latex(note).replace("+-", r"$\pm$") for note in notes)
    return "\n".join([*table, r"\end{tabular}", "", r"{\footnotesize", *note_lines, r"\par}", ""])
