"""Splits lines of a text table into cells, and classifies and parses each cell."""

import csv
import math
import re
import unicodedata

from tasks.readers.timestamps import CLOCK_CELL

NUMBER, CLOCK, TEXT, BLANK = "number", "clock", "text", "blank"
_PLAIN = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_NOT_AVAILABLE = re.compile(r"|#?n/?a|null|none|-{1,3}|\?|#[\w/]+[!?]", re.IGNORECASE)
_ACCOUNTING_MINUS = re.compile(r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,' \u2019]\d{3})+(\.\d*)?")


def split_cells(line: str, separator: str) -> list[str]:
    """Returns a line's cells, without the empty ones at its end. A space stands for any run of spaces."""
    cells = line.split(None if separator == " " else separator)
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def parse_number(cell: str, decimal: str) -> float | None:
    """Returns the value of `cell` with the mark `decimal`: NaN for a missing value, and None for text."""
    if _PLAIN.fullmatch(cell := cell.translate(str.maketrans(",.", ".,")) if decimal == "," else cell):
        return float(cell)
    plain = _ACCOUNTING_MINUS.sub(r"-\1\2", unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    plain = re.sub(r"[^-\d.]", "", plain) if _GROUPED.fullmatch(plain) else plain
    return parse_number(plain, ".") if plain != cell else math.nan if _NOT_AVAILABLE.fullmatch(cell) else None


def classify_cell(cell: str) -> str:
    """Returns NUMBER, with either decimal mark, or CLOCK, TEXT or BLANK."""
    if _PLAIN.fullmatch(cell):
        return NUMBER
    if "\t" in cell or ";" in cell or "|" in cell:  # a whole row, split at the wrong separator
        return TEXT
    if ":" in cell or (parse_number(cell, ".") is None and parse_number(cell, ",") is None):
        return CLOCK if ":" in cell and CLOCK_CELL.fullmatch(cell) else TEXT
    return BLANK if _NOT_AVAILABLE.fullmatch(cell) else NUMBER


def has_number(cells: list[str]) -> bool:
    """Returns whether any of `cells` is a number."""
    return NUMBER in map(classify_cell, cells)
