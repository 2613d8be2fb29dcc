"""A machine's verdicts as CSV and as JSON."""

import csv
import io
import json
from functools import cache

from tasks.monitoring.history import History, Verdict
from tasks.monitoring.limits import INDICATORS
from tasks.spreadsheet import escape_formula

COLUMNS = [*Verdict._fields[:-1], *(f"evidence_{name}" for name in INDICATORS)]
FILE_SIGNATURE = ",".join(COLUMNS[:6])


def format_csv(history: History) -> str:
    """Returns a row of COLUMNS for each snapshot, with ISO 8601 times."""
    output, escape_cached = io.StringIO(), cache(escape_formula)  # labels and reasons repeat
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(COLUMNS)
    for file, time, state, label, *measurements, reason, evidence in history.verdicts:
        identity = (escape_formula(file), time and time.isoformat(), state, escape_cached(label))
        writer.writerow((*identity, *measurements, escape_cached(reason), *evidence.values()))
    return output.getvalue()


def format_json(history: History) -> str:
    """Returns a JSON array with each snapshot's Verdict as an object, with ISO 8601 times."""
    rows = [row._asdict() | {"time": row.time and row.time.isoformat()} for row in history.verdicts]
    return json.dumps(rows, check_circular=False) + "\n"
