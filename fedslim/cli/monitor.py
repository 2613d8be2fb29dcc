"""`fedslim monitor`: watch a machine over a series of snapshots."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedslim.cli import machine_options as options
from fedslim.cli.machine_options import Format

if TYPE_CHECKING:
    from tasks.monitoring.history import History

MAX_CHANGES = MAX_SKIPPED = 20


def monitor_machine(
    model: options.ModelPath,
    snapshots: Annotated[
        Path, typer.Argument(metavar="FOLDER|MANIFEST", help="One machine's snapshots, a file for each.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the page, the table and what has been read.")],
    rpm: options.Rpm = None,
    bearing: options.Bearing = None,
    baseline: options.Baseline = None,
    baseline_first: Annotated[
        int | None,
        typer.Option(metavar="N", help="Take the first N snapshots as the baseline.  [default: 20]"),
    ] = None,
    trust_baseline: Annotated[
        bool, typer.Option("--trust-baseline", help="Take the baseline as healthy, whatever the model finds.")
    ] = False,
    restart_at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Clear the state and begin a new baseline, as after a repair."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="HOURS", help="When to report a silent logger or a lost signal.  [default: learned]"
        ),
    ] = None,
    sample_rate: options.SampleRate = None,
    channels: options.Channels = "",
    unit: Annotated[
        str | None,
        typer.Option(metavar="U", help="The samples' unit, such as g, where the files state none."),
    ] = None,
    full_scale: Annotated[
        str | None,
        typer.Option(metavar="VALUE", help="What an audio file's largest value is, such as '16 g'."),
    ] = None,
    sensitivity: Annotated[
        str | None,
        typer.Option(metavar="VALUE", help="The sensor's, such as '100 mV/g', for volts or counts."),
    ] = None,
    output: options.Output = Format.TABLE,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print nothing while the exit status is 0.")] = False,
) -> None:
    """Watch a machine over a series of snapshots. Run again, it reads only the new ones.

    The exit status is 0 if all is well, 3 for a warning, 4 for an alarm, 5 if the sensor or the newest files
    are of no use, 6 if the logger has gone silent, and 1 for an error.
    """
    from fedslim_app.monitoring import run_monitor
    from fedslim_app.reports.monitor_table import format_csv, format_json
    from tasks.monitoring.monitor import MonitorOptions

    monitor_options = MonitorOptions(
        baseline=baseline or (),
        baseline_first=baseline_first,
        trust_baseline=trust_baseline,
        restart_at=restart_at,
        timeout=timeout,
        unit=unit,
        full_scale=full_scale,
        sensitivity=sensitivity,
    )
    diagnoser = options.build_diagnoser(model, sample_rate, channels, rpm, bearing, None)
    history = run_monitor(diagnoser, snapshots, out, monitor_options)
    if quiet and not history.status:
        return
    notes = [*history.notes, *(f"Skipped {problem}" for problem in history.skipped[-MAX_SKIPPED:])]
    if len(history.skipped) > MAX_SKIPPED:
        notes.append(f"{len(history.skipped) - MAX_SKIPPED:,} earlier files were skipped too.")
    if output != Format.TABLE:  # no row stands for an outage
        notes += history.outages.values()
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    sys.stdout.write(
        {Format.TABLE: _format_summary, Format.JSON: format_json, Format.CSV: format_csv}[output](history)
    )
    raise typer.Exit(int(history.status))


def _format_summary(history: History) -> str:
    from tasks.readers.listing import format_plain_table

    changes = history.changes()
    rows = [
        [verdict.when, verdict.state, verdict.condition, verdict.label, f"{verdict.health_index:.2f}"]
        for verdict in changes[-MAX_CHANGES:]
    ]
    lines = [
        format_plain_table(["From", "State", "Condition", "Diagnosis", "Health index"], rows),
        *(
            [f"Only the last {MAX_CHANGES} of {len(changes):,} changes are shown."]
            if changes[MAX_CHANGES:]
            else []
        ),
        "",
        *history.summary(),
        f"Snapshots: {len(history.verdicts):,}. Files read now: {history.files_read:,}. "
        f"The page is {history.page}",
    ]
    return "\n".join(lines) + "\n"
