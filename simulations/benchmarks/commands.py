"""Runs the `fedslim` command for the benchmarks."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FEDSLIM = str(Path(sys.executable).with_name("fedslim"))

type Result = dict[str, Any]  # the content of result.json


def ensure_run(run_path: Path, settings: Mapping[str, object]) -> Result:
    """Returns the result in `run_path`, after running `settings` in-process if there is none yet."""
    if not (run_path / "result.json").exists():
        settings = {"export": "false", "report": "false", **settings}
        options = [f"--set={key}={value}" for key, value in settings.items()]
        command = [FEDSLIM, "run", "--engine=inprocess", f"--out={run_path}", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((run_path / "result.json").read_text())
