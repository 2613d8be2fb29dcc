"""Writes a report: one self-contained HTML file, and its figures and tables as files beside it."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedslim_app.reports.drawing import Chart
from fedslim_app.reports.tables import Table
from fedslim_app.reports.templating import render_template
from fedslim_app.results.run_directory import RunDirectory
from strategies.runtime.migration import infer_report_ledger
from tasks.files import find_unused_path, read_json, write_atomically, write_json

SIMULATED_WARNING = (
    "Simulated data: these figures come from the built-in rig, and say nothing about a real machine."
)
DEVELOPMENT_WARNING = "Development split: the test data was left out, and these are not test scores."
FILE_SIGNATURE = b'<meta name="generator" content="fedslim">'

type Part = str | Chart | Table | None


class Section:
    """A heading with its paragraphs, charts and tables, in that order. None among `parts` is skipped."""

    def __init__(self, title: str, parts: Sequence[Part]) -> None:
        self.title = title
        self.paragraphs = [part for part in parts if isinstance(part, str)]
        self.charts = [part for part in parts if isinstance(part, Chart)]
        self.tables = [part for part in parts if isinstance(part, Table)]


@dataclass(frozen=True)
class Page:
    """The content of a report. Empty sections are not shown."""

    title: str
    subtitle: str
    verdict: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Section]
    key_figures: Mapping[str, object] = field(default_factory=dict)


def write_html(path: Path, page: Page, *, has_assets: bool = False) -> None:
    """Writes the page alone. With `has_assets`, its footer points to the files of `write_report`."""
    html = render_template("report", page=page, has_assets=has_assets)
    write_atomically(path, html.encode(errors="replace"), durable=False)


def is_generated_page(path: Path) -> bool:
    """Returns whether `write_html` wrote the file."""
    with path.open("rb") as file:
        return FILE_SIGNATURE in file.read(200)


def _encode_assets(sections: Iterable[Section]) -> Iterator[tuple[str, bytes]]:
    for section in sections:
        for chart in section.charts:
            yield f"figures/{chart.name}.png", chart.png
        for table in section.tables:
            yield f"tables/{table.name}.csv", table.to_csv()
            yield f"tables/{table.name}.md", table.to_markdown().encode()
            yield f"tables/{table.name}.tex", table.to_latex().encode()


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def write_report(path: Path, page: Page) -> None:
    """Writes the page to `path`, and its assets into figures/ and tables/ beside it.

    A ledger records each asset's digest, so that a later report deletes only the unmodified ones. An asset
    whose name is taken by any other file gets a number.
    """
    directory, assets = path.parent, dict(_encode_assets(page.sections))
    ledger_path = directory / ".report-files.json"
    previous_digests = read_json(ledger_path) if ledger_path.exists() else infer_report_ledger(path, assets)
    for name, digest in previous_digests.items():
        asset_path = directory / name
        is_asset = re.fullmatch(r"(figures|tables)/[^/]+", name) and asset_path.is_file()
        if is_asset and digest in (None, _compute_digest(asset_path.read_bytes())):
            asset_path.unlink()
    digests = {}
    for name, content in assets.items():
        asset_path = find_unused_path(directory / name)
        RunDirectory(asset_path.parent).create()
        write_atomically(asset_path, content, durable=False)
        digests[asset_path.relative_to(directory).as_posix()] = _compute_digest(content)
    write_json(ledger_path, digests)
    write_html(path, page, has_assets=True)
