"""`fedslim predict`: diagnose recordings with an exported model."""

import csv
import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedslim.cli import machine_options as options
from fedslim.cli.machine_options import Format

if TYPE_CHECKING:
    from tasks.inference.diagnoser import Diagnosis

type Row = dict[str, Any]


def predict_faults(
    model: options.ModelPath,
    files: Annotated[list[Path], typer.Argument(metavar="FILE|FOLDER...", help="Recordings to diagnose.")],
    sample_rate: options.SampleRate = None,
    channels: options.Channels = "",
    rpm: options.Rpm = None,
    bearing: options.Bearing = None,
    baseline: options.Baseline = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a page of evidence for each recording.")
    ] = None,
    output: options.Output = Format.TABLE,
) -> None:
    """Diagnose recordings with an exported model."""
    from tasks.errors import FedslimError
    from tasks.inference.recordings import list_recording_specs

    diagnoser = options.build_diagnoser(model, sample_rate, channels, rpm, bearing, baseline)
    recordings, rows = [recording for path in files for recording in list_recording_specs(path)], []
    _ = diagnoser.baseline  # a fault in it is told once, and not for each recording
    if explain:
        from fedslim_app.reports.explanation import ExplanationWriter

        pages = ExplanationWriter(explain, diagnoser)
    for recording in recordings:
        try:
            opened = diagnoser.load_recording(recording)
            diagnosis = diagnoser.diagnose_loaded(opened)
        except FedslimError as error:
            print(f"fedslim: {error}", file=sys.stderr)
            continue
        rows.append(
            _build_row(diagnosis) | ({"page": str(pages.write_page(opened, diagnosis))} if explain else {})
        )
        for note in diagnosis.notes:
            print(f"note: {diagnosis.file}: {note}", file=sys.stderr)
    {Format.TABLE: _print_table, Format.JSON: _print_json, Format.CSV: _print_csv}[output](rows)
    if len(rows) < len(recordings):
        raise typer.Exit(1)


def _build_row(diagnosis: Diagnosis) -> Row:
    return {
        "file": str(diagnosis.file),
        "label": diagnosis.label,
        "confidence": round(diagnosis.confidence, 6),
        "windows": diagnosis.windows,
        "probabilities": {name: round(value, 6) for name, value in diagnosis.probabilities.items()},
        "reason": diagnosis.reason,
        "starts_at": diagnosis.starts_at and round(diagnosis.starts_at, 3),
        "rpm": diagnosis.rpm and round(diagnosis.rpm, 1),
        "notes": diagnosis.notes,
    }


def _format_votes(row: Row) -> str:
    votes: Counter[str] = Counter(row["windows"])
    return ", ".join(f"{count:,} {label}" for label, count in votes.most_common())


def _print_json(rows: list[Row]) -> None:
    print(json.dumps(rows))


def _print_csv(rows: list[Row]) -> None:
    from tasks.spreadsheet import escape_formula

    flat_rows = [
        {key: value for key, value in row.items() if key != "probabilities"}
        | {
            "confidence": f"{row['confidence']:.6f}",
            "windows": len(row["windows"]),
            "notes": " ".join(row["notes"]),
            "votes": _format_votes(row),
        }
        | {f"probability of {name}": value for name, value in row["probabilities"].items()}
        for row in rows
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(flat_rows[0] if flat_rows else ["file", "label", "confidence", "windows"])
    writer.writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row.values()]
        for row in flat_rows
    )


def _print_table(rows: list[Row]) -> None:
    from tasks.readers.listing import format_plain_table

    cells = [
        [
            row["file"],
            row["label"],
            f"{row['confidence']:.1%}" if row["confidence"] else "-",
            _format_votes(row),
            row["reason"],
        ]
        for row in rows
    ]
    if rows:
        print(format_plain_table(["File", "Diagnosis", "Confidence", "Windows", "Reason"], cells))
    if rows and "page" in rows[0]:
        print(f"The pages of evidence are in {Path(rows[0]['page']).parent}")
