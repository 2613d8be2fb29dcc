"""Formats tables of users' file names and labels for a terminal, with no markup or wrapping."""

from collections.abc import Sequence

from rich.cells import cell_len


def format_plain_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns `rows` in left-aligned columns under `headings`. Unprintable characters become `?`."""
    cells = [
        ["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in [headings, *rows]
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )
