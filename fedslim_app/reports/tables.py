"""A table, as CSV, Markdown and LaTeX. User-supplied text is escaped in each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedslim_app.results.run_directory import encode_csv

MISSING_TEXT = "n/a"
# An underscore inside a word starts no emphasis.
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# pandas' Styler could write the LaTeX, but importing it adds 0.4 s to every run.
LATEX_ESCAPES = str.maketrans(
    {special: f"\\{special}" for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # at the start of a row, these would belong to the line break
)
LATEX_OPENING = r"""% Needs \usepackage{graphicx}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\small\setlength{\tabcolsep}{3pt}%
"""


class Number(NamedTuple):
    """A numeric entry. CSV holds its `value`, and the other formats its `text`."""

    value: float | None
    text: str

    def __str__(self) -> str:
        return self.text


class BestScore(str):
    """The best entry of its column, which LaTeX sets in bold."""


type Entry = str | int | Number


def format_number(value: float | None, pattern: str = "{:,.0f}") -> Number:
    """Formats `value` with the `str.format` pattern, and None as MISSING_TEXT."""
    return Number(value, MISSING_TEXT if value is None else pattern.format(value))


def format_percent(fraction: float | None) -> Number:
    """Formats a fraction as a percentage with one decimal."""
    return format_number(fraction, "{:.1%}")


def replace_unprintable(text: str) -> str:
    """Replaces line breaks and other unprintable characters with spaces."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def _escape_markdown(entry: Entry) -> str:
    if not isinstance(entry, str):
        return str(entry)
    return MARKDOWN_SPECIAL.sub(r"\\\g<0>", replace_unprintable(entry)).translate(MARKDOWN_ENTITIES)


def _escape_latex(entry: Entry) -> str:
    text = replace_unprintable(str(entry)).translate(LATEX_ESCAPES)
    return rf"\textbf{{{text}}}" if isinstance(entry, BestScore) else text


@dataclass(frozen=True)
class Table:
    """A table of a report. Each of `rows` has one entry for each of `columns`."""

    name: str  # the stem of its files; never user-supplied
    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    caption: str = ""
    text_column_count: int = 1  # the leading columns, which align left
    is_on_page: bool = True  # if False, it is only written to files
    latex_hidden_columns: Sequence[str] = ()

    def to_csv(self) -> bytes:
        """Returns UTF-8 CSV with unrounded values."""
        values = ([entry.value if isinstance(entry, Number) else entry for entry in row] for row in self.rows)
        return encode_csv([dict(zip(self.columns, row, strict=True)) for row in values])

    def to_markdown(self) -> str:
        """Returns a GitHub-flavoured table, followed by the caption."""
        header, *rows = (map(_escape_markdown, row) for row in (self.columns, *self.rows))
        rule = ["---" if index < self.text_column_count else "---:" for index in range(len(self.columns))]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"{table}\n{_escape_markdown(self.caption)}\n" if self.caption else table

    def to_latex(self) -> str:
        """Returns a `tabular` that shrinks to the line width if it is wider. The caption is a comment."""
        indices = [index for index, name in enumerate(self.columns) if name not in self.latex_hidden_columns]
        header, *rows = (
            " & ".join(_escape_latex(row[index]) for index in indices) + r" \\"
            for row in (self.columns, *self.rows)
        )
        alignments = "".join("l" if index < self.text_column_count else "r" for index in indices)
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
        comment = f"% {replace_unprintable(self.caption)}\n" if self.caption else ""
        return comment + LATEX_OPENING + "\n".join([*lines, r"\end{tabular}}", ""])
