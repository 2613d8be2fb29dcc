"""Infers a text table's separator, column types, header and first row from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress

from tasks.errors import FedslimError
from tasks.readers.cells import (
    BLANK,
    CLOCK,
    NUMBER,
    TEXT,
    classify_cell,
    has_number,
    parse_number,
    split_cells,
)
from tasks.readers.names import normalize_words
from tasks.readers.roles import get_named_role
from tasks.readers.table import MAX_COLUMNS, Fields
from tasks.readers.units import is_unit

LVM = "LabVIEW Measurement"
PACKED_WAVEFORM_MESSAGE = (
    "a whole waveform is packed into one row or one cell. Save one sample a row, one channel a column."
)
_AMBIGUOUS_COMMA_MESSAGE = "commas seem to mark both its columns and its decimals. Save it with semicolons."
# Serial monitors write `10:00:00.010 -> 0.7,0.1` and `X:0.7,Y:0.1`, in which these marks separate cells too.
_SERIAL_MARK = re.compile(r" *-> *|(?<![\w.:])([^\W\d]\w*+[)\]]?) *[:=] *(?=[-+.\d])")
_FIELD = re.compile(r"([^\W\d][\w ()\[\]/.-]{0,60}?)[\s\"]*[:=,;\t ][\s\"]*(?=(\d[^;|\"]*))")
_TEXT_FIELD = re.compile(
    r"(?i)[#%\s\"]*(time ?_?zone|tz|utc ?_?offset|units?)[\s\"]*[:=,;\t][\s\"]*([^,;\t\"]+)[\s,;\"]*"
)
_UNIT_CANDIDATE = re.compile(r"(?<=\d) ?((?![eE][-+]?\d)(?:[^\W\d]|[°%])[^\s,;|:=\"]*+)(?! *[:=])")
_LIST_KEY = re.compile(r"(legend|channel names?)|(y |channel )?units?( label)?")
_UNIT_MARK = "\0"


@dataclass
class Layout:
    """The syntax of a text table's rows. `is_serial` marks the output of a serial monitor."""

    separator: str
    is_serial: bool
    kinds: list[str]  # of each cell in a row
    decimal: str = "."
    unit_suffix: re.Pattern[str] | None = None  # matches the units that follow numbers, as in `0.7 g`

    def normalize_text(self, text: str) -> str:
        """Returns `text` without unit suffixes, and with a serial monitor's marks as separators."""
        text = self.unit_suffix.sub("", text) if self.unit_suffix else text
        return _SERIAL_MARK.sub(rf"\1{self.separator}", text) if self.is_serial else text

    def split_line(self, line: str) -> list[str]:
        """Returns the cells of `line`."""
        return split_cells(self.normalize_text(line), self.separator)

    def find_cell_units(self, line: str) -> dict[int, str]:
        """Returns the unit that follows the number in each cell that has one."""
        if not self.unit_suffix:
            return {}
        cells = replace(self, unit_suffix=None).split_line(self.unit_suffix.sub(rf"{_UNIT_MARK}\g<1>", line))
        return {
            index: cell.partition(_UNIT_MARK)[2] for index, cell in enumerate(cells) if _UNIT_MARK in cell
        }

    def is_truncated(self, line: str, next_line: str) -> bool:
        """Returns whether `line` lacks the start that a complete `next_line` has."""
        cells, next_cells = self.split_line(line), self.split_line(next_line)
        if list(map(classify_cell, next_cells)) != self.kinds:
            return False
        is_name_cut = self.kinds[0] == TEXT and cells[0] != next_cells[0] and next_cells[0].endswith(cells[0])
        return len(cells) < len(next_cells) or is_name_cut

    def is_sample_row(self, cells: list[str]) -> bool:
        """Returns whether `cells` are samples, even with some invalid, and not a remark, heading or total."""
        numeric_cells = compress(cells, (kind in (NUMBER, CLOCK) for kind in self.kinds))
        kinds = list(map(classify_cell, numeric_cells))
        has_title = cells and classify_cell(cells[0]) == TEXT and not re.search(r"\d[.,]\d", cells[0])
        # Where the first two columns are blank, a scope may write its settings there, beside the samples.
        allows_title = self.kinds[0] == TEXT or self.kinds[:2] == [BLANK, BLANK]
        return NUMBER in kinds and 2 * kinds.count(TEXT) <= len(kinds) and (allows_title or not has_title)


def find_layout(lines: list[str]) -> Layout:
    """Infers the layout from a file's first `lines`. Raises if they hold no table, or an ambiguous one."""
    digit_lines = list(filter(re.compile(r"\d").search, lines))
    if lines[0].startswith(LVM):  # Only its header lines start with a letter.
        digit_lines = [line for line in digit_lines if not line[0].isalpha()] * 2
    tail = digit_lines[-min(512, len(digit_lines) // 2 + 1) :]
    body = [line[:20_000] for line in tail[:: -(len(tail) // 24 | 1)]]
    is_serial = 2 * sum(bool(_SERIAL_MARK.search(line)) for line in body) > len(body)
    unit_suffix = _find_unit_suffix(body, is_serial)
    body = [unit_suffix.sub("", line) for line in body] if unit_suffix else body
    separators = [mark for mark in "\t;| ," if mark == "\t" or mark in "".join(body)]
    splits = {mark: [Layout(mark, is_serial, []).split_line(line) for line in body] for mark in separators}
    scores = {mark: _count_parsed_digits(rows) for mark, rows in splits.items()}
    separator = max(separators, key=scores.__getitem__)
    if separator != "," and scores.get(",") == scores[separator] and _is_comma_separator(lines, splits[","]):
        separator = ","
    if max(widths := sorted(map(len, sample := splits[separator])) or [0]) > MAX_COLUMNS:
        raise FedslimError(PACKED_WAVEFORM_MESSAGE)
    width = widths[len(widths) * 3 // 4]
    columns = [[classify_cell(row[i]) for row in sample if i < len(row)] for i in range(width)]
    kinds = [max((NUMBER, CLOCK, TEXT), key=column.count) for column in columns]
    kinds = [kind if 4 * columns[i].count(kind) > len(sample) else BLANK for i, kind in enumerate(kinds)]
    if NUMBER not in kinds:
        raise FedslimError("it has no rows of numbers.")
    is_numeric = [kind == NUMBER for kind in kinds]
    cells = [cell for row in sample for cell in compress(row, is_numeric) if classify_cell(cell) == NUMBER]
    decimals = [mark for mark in ".," if all(parse_number(cell, mark) is not None for cell in cells)]
    if not decimals:
        raise FedslimError("it mixes decimal points and decimal commas. Save it with one of them.")
    if separator == "," and "-0" in cells and re.search(r",0\d", text := ",".join(cells)) and "." not in text:
        raise FedslimError(_AMBIGUOUS_COMMA_MESSAGE)
    comma = next((cell for cell in cells if "," in cell), None)
    if comma and decimals[1:] and any(re.fullmatch(r"[-+]?\d{3}", cell) for cell in cells):
        raise FedslimError(f"the comma in '{comma}' may mark decimals or thousands. Use no thousands marks.")
    return Layout(separator, is_serial, kinds, decimals[-1] if comma else decimals[0], unit_suffix)


def _count_parsed_digits(rows: list[list[str]]) -> int:
    return sum(sum(map(str.isdigit, cell)) for row in rows for cell in row if classify_cell(cell) != TEXT)


def _find_unit_suffix(lines: list[str], is_serial: bool) -> re.Pattern[str] | None:
    """Returns a pattern for the units that follow a number in most of `lines`."""
    if not re.search(r"[^-+\d\s.,;:|eE]", "".join(lines)):
        return None
    counts = Counter(unit for line in lines for unit in set(_UNIT_CANDIDATE.findall(line)))
    if not (units := [unit for unit, count in counts.items() if 2 * count > len(lines) and is_unit(unit)]):
        return None
    alternatives = "|".join(map(re.escape, units))
    # In a table, `30Hz` may be a condition, and the `N` in `0.7 N` a label in a column of its own.
    decimal_mark = "[.,]" if re.search("[;\t]", lines[0]) else r"\."
    is_measurement = re.search(rf"{decimal_mark}\d+ ?({alternatives})", lines[0])
    is_unit_separate = not re.search("[,;\t|]", lines[0]) and re.search(r" [A-Za-z]$", lines[0].rstrip())
    if not is_serial and (not is_measurement or (is_unit_separate and "g" not in units)):
        return None
    return re.compile(rf"(?<=\d) ?({alternatives})(?![^\s,;|\"]| *[:=])")


def _is_comma_separator(lines: list[str], sample: list[list[str]]) -> bool:
    """Returns whether `12,345` is two numbers. Raises if nothing in the file decides it."""
    rows = [row for row in sample if len(row) > 1]
    if not rows or any(len(row) > 2 or "." in "".join(row) for row in rows):
        return bool(rows)
    if any(row[0] == "-0" or re.match(r"0\d|\d+[eE]", row[1]) for row in rows):
        return False
    if titles := [row for line in lines if (row := split_cells(line, ",")) and not has_number(row)]:
        return len(titles[-1]) > 1
    raise FedslimError("a row may be two whole numbers or one with a decimal comma. Add a header row.")


def find_first_row(lines: list[str], layout: Layout, notes: list[str]) -> int:
    """Returns the index of the first line of samples."""
    width, run, header = len(layout.kinds), list[int](), list[int]()
    for index, cells in enumerate(map(layout.split_line, lines)):
        cell_count = max(
            len(cells), lines[index].count(layout.separator) + 1 if layout.separator != " " else 0
        )
        if layout.is_sample_row(cells):
            (run if run or cell_count >= width or TEXT in layout.kinds[1:] else header).append(index)
        elif len(cells) >= width and len(run) < 3 and not has_number(cells):  # Names end a header.
            header, run = (header + run, []) if width > 1 or "." not in lines[[*run, 0][0]] else (header, run)
        if len(run) > 4:
            break
    if not run:
        raise FedslimError("it has no rows of numbers.")
    # Whole numbers above fractions may head the columns, as 0, 1, 2 or 1, 2, 3, or be a count or a rate.
    first, *rest = (list(filter(None, layout.split_line(lines[index]))) for index in run)
    is_count = first[1:] and any(first == [str(i + n) for i in range(len(first))] for n in (0, 1))
    is_large = all(len(first[0]) > 2 + len(re.split("[.,]", row[0].lstrip("-"))[0]) for row in rest)
    if (is_count or is_large) and "".join(first).isdigit() and any(re.search("[.,]", r[-1]) for r in rest):
        header.append(run.pop(0))
    notes += [f"Line {index + 1} holds numbers, but is read as part of the header." for index in header[:3]]
    # A serial capture often starts in the middle of a line, whose cells are then in the wrong columns.
    if layout.is_serial and run[0] + 1 < len(lines) and layout.is_truncated(lines[run[0]], lines[run[0] + 1]):
        notes.append(f"Line {run[0] + 1} is incomplete, and is left out.")
        return run[0] + 1
    return run[0]


def parse_names_and_units(lines: list[str], layout: Layout) -> tuple[dict[int, str], dict[int, str]]:
    """Returns the names and the units by column index. `lines` are the header and the first row."""
    header, cells = lines[:-1], layout.split_line(lines[-1])
    if layout.is_serial and TEXT in layout.kinds[:-1]:  # In `X:0.7`, the text names the number.
        return _read_serial_names(cells, layout.kinds, layout.find_cell_units(lines[-1]))
    width, names, units, titles = len(layout.kinds), dict[int, str](), dict[int, str](), list[list[str]]()
    # Where spaces separate, `Time (s)` is still one name.
    pattern = r"\S+(?: [(\[][^)\]]*[)\]])?" if layout.separator == " " and '"' not in "".join(header) else ""
    header = [line.lstrip("#% ").split("-> ")[-1] for line in header if classify_cell(line) != BLANK]
    rows = [
        r for h in header if (r := re.findall(pattern, h) if pattern else split_cells(h, layout.separator))
    ]
    for position, row in enumerate(rows, 1 - len(rows)):
        if key := _LIST_KEY.fullmatch(normalize_words(row[0])):
            entries = row[1:] if len(row) > 2 or width < 3 else " ".join(row[1:]).split()
            if key[1] or len(entries) > 1 or width < 3:  # A single unit is that of every sensor.
                (names if key[1] else units).update(enumerate(entries, int(width > len(entries))))
        elif position > -3 and TEXT in map(classify_cell, row) and not has_number(row[1:width]):
            # R's row names and a serial monitor's clock have no heading.
            row = ["", *row] if len(row) == width - 1 > 1 and layout.kinds[0] in (TEXT, CLOCK) else row
            if not position and width >= 2 * len(row) - 1 > 1 and re.fullmatch(r"[-\d ,]+,\d+", lines[-1]):
                raise FedslimError(_AMBIGUOUS_COMMA_MESSAGE)
            is_heading = len(row) == width or (
                len(row) > width and not pattern and layout.separator in lines[-1]
            )
            titles += (
                [row] if is_heading and not (len(row) == 1 and re.search(r"[:=]|\d\.\d", row[0])) else []
            )
    cells = [cell.strip("()[] ") for cell in titles[-1][:width]] if titles[1:] else []
    if 2 * sum(is_unit(cell) for cell in cells if cell not in ("t", "a")) > sum(map(bool, cells)):
        units, titles = {i: c for i, c in enumerate(cells) if c not in ("", "-")}, titles[:-1]
    return names or dict(enumerate(titles[-1] if titles else [])), units | layout.find_cell_units(lines[-1])


def _read_serial_names(
    cells: list[str], kinds: list[str], units: dict[int, str]
) -> tuple[dict[int, str], dict[int, str]]:
    """Returns the names and units in a line such as `Accel X: 0.7, Y: 0.1 m/s2`.

    Names that differ only in their axis letter share the text before the first and the unit after the last.
    """
    names = {
        index + 1: cell for index, cell in enumerate(cells) if kinds[index : index + 2] == [TEXT, NUMBER]
    }
    groups: list[list[int]] = []
    previous_stem = None
    for index, name in names.items():
        stem = re.sub(r"(?i)[xyz]$", "", name.split()[-1]) if re.search(r"(?i)[xyz]$", name) else None
        if stem is None or stem != previous_stem or " " in name or name[-1] in "xX":
            groups.append([])
        groups[-1].append(index)
        previous_stem = stem
    for group in (group for group in groups if len(group) > 1):
        prefix, _, names[group[0]] = names[group[0]].rpartition(" ")
        for index in group:
            names[index] = f"{prefix} {names[index]}" if get_named_role(prefix) else names[index]
            if group[-1] in units:
                units.setdefault(index, units[group[-1]])
    return names, units


def parse_header_fields(lines: list[str], layout: Layout) -> Fields:
    """Returns (name, text) for each value in `lines` that follows its name, or is below it."""
    fields, above = list[tuple[str, str]](), list[str]()
    for line in lines:
        cells = split_cells(line := line[:1000], layout.separator)
        # In `fs = 12,000 Hz` a comma is part of the number, even if commas separate the columns.
        is_prose = layout.separator == " " or re.match(r"[^,;\t\d]*[:=] *\d", line)
        fields += _FIELD.findall(line if is_prose else "\t".join(cells))
        fields += zip(above, cells, strict=False) if above[1:] and not has_number(above) else ()
        fields += [(match[1], match[2].strip())] if (match := _TEXT_FIELD.fullmatch(line)) else []
        above = cells
    # The mark that the samples don't use for decimals separates thousands.
    grouped = rf"^([1-9]\d?\d?)[{'.' if layout.decimal == ',' else ','}](\d\d\d)(?![\d.,]|\s*[kM])"
    return tuple((name, re.sub(grouped, r"\1\2", text)) for name, text in fields)
