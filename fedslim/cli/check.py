"""`fedslim data check`: say what was read from recordings, and what is wrong with them."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedslim.cli.options import (
    Overrides,
    TableOrJson,
    TableOrJsonOption,
    parse_overrides,
    require_positive_rate,
)

if TYPE_CHECKING:
    from tasks.validation.check import CheckReport

_FIGURE_DIRECTORY = Path("fedslim-check")


def check_recordings(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE|MANIFEST|FOLDER...", help="What to read and look over.")
    ],
    output: TableOrJsonOption = TableOrJson.TABLE,
    window: Annotated[
        int | None, typer.Option(min=16, help="Samples in a window.  [default: as a run would choose]")
    ] = None,
    sample_rate: Annotated[
        float | None, typer.Option(metavar="HZ", help="The rate of files that don't state one.")
    ] = None,
    channels: Annotated[
        str, typer.Option(metavar="A,B", help="The columns to read, where no manifest names them.")
    ] = "",
    pictures: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help=f"Where each class's waveform and spectrum go.  [default: {_FIGURE_DIRECTORY}]",
        ),
    ] = None,
    uploads: Annotated[
        bool, typer.Option("--uploads", help="Show instead what a site with these recordings would send.")
    ] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A run's setting, for --uploads.")
    ] = None,
) -> None:
    """Show what is read from recordings, and every problem with them."""
    from tasks.errors import FedslimError
    from tasks.validation.check import check_data

    require_positive_rate(sample_rate)
    channel_names = [name.strip() for name in channels.split(",") if name.strip()]
    if uploads and channel_names:
        raise FedslimError(
            f"--uploads shows a training run, which takes no --channels {channels}. "
            "Name them in a manifest's `channels` column."
        )
    if uploads:
        _print_uploads(paths, parse_overrides(assignments, window=window, sample_rate=sample_rate), output)
        return
    if assignments:
        raise FedslimError(f"--set {assignments[0]} has an effect only with --uploads.")
    report = check_data(paths, window, sample_rate, channel_names)
    (_print_json if output is TableOrJson.JSON else _print_tables)(report)
    # Files without a class are drawn only on request.
    if drawable := [r for r in report.recordings if r.window_count and (pictures or r.entry.site)]:
        from tasks.validation.figures import save_class_figures

        try:
            figure_paths = save_class_figures(drawable, pictures or _FIGURE_DIRECTORY, report.window)
            report.notes.append(
                f"Pictures are in {figure_paths[0].parent}: {', '.join(path.name for path in figure_paths)}"
            )
        except FedslimError as error:
            (report.problems if pictures else report.notes).append(str(error))
    message_stream = sys.stderr if output is TableOrJson.JSON else sys.stdout
    for kind, texts in (("note", report.notes), ("problem", report.problems)):
        for text in texts:
            print(f"{kind}: {text}", file=message_stream)
    print(
        f"Recordings read: {len(report.recordings)}. Problems: {len(report.problems) or 'none'}.",
        file=message_stream,
    )
    if report.problems:
        raise typer.Exit(1)


def _print_uploads(paths: list[Path], overrides: Overrides, output: TableOrJson) -> None:
    from fedslim_app.upload_preview import format_preview_json, format_preview_text, preview_uploads

    replies = [reply for path in paths for reply in preview_uploads(path, overrides)]
    print((format_preview_json if output is TableOrJson.JSON else format_preview_text)(replies))


def _print_json(report: CheckReport) -> None:
    signals = [recording.signal for recording in report.recordings]
    rows = [
        {"path": str(s.path), "sample_rate": s.sample_rate, "channels": s.channels, "samples": s.length}
        for s in signals
    ]
    print(json.dumps(rows, indent=2))


def _print_tables(report: CheckReport) -> None:
    from tasks.readers.listing import format_plain_table

    rows = [
        [
            str(r.entry.path),
            f"{r.signal.sample_rate:g}" if r.signal.sample_rate else "not stated",
            f"{r.signal.length:,}",
            f"{r.window_count:,}",
            ", ".join(r.signal.channels),
        ]
        for r in report.recordings
    ]
    if rows:
        print(
            format_plain_table(["Recording", "Rate (Hz)", "Samples", "Windows", "Channels"], rows), end="\n\n"
        )
    if counts := report.count_windows_by_site_and_class():
        sites, labels = (sorted(set(names)) for names in zip(*counts, strict=True))
        rows = [[site, *(f"{counts[site, label]:,}" for label in labels)] for site in sites]
        print(
            format_plain_table(["Windows by site", *(label or "(unlabelled)" for label in labels)], rows),
            end="\n\n",
        )
