import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from tasks.plugins import PACKAGES

TEMPLATE_DIRECTORY = Path("fedslim_app/reports/templates")
BUILD_COMMANDS = {
    "fab": [Path(sys.executable).with_name("flwr"), "build"],
    "whl": [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", "."],
}
RENDER_SCRIPT = """
from fedslim_app.reports import templating
page = dict(title="<script>", subtitle="", verdict=[], warnings=[], key_figures={}, sections=[])
print(templating.__file__, templating.render_template("report", page=page, has_assets=False))
"""


@pytest.mark.parametrize("suffix", BUILD_COMMANDS)
def test_templates_render_from_distribution(suffix, tmp_path):
    project, installation = tmp_path / "project", tmp_path / "installation"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, project / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    subprocess.run(BUILD_COMMANDS[suffix], cwd=project, check=True)
    shutil.unpack_archive(next(project.glob(f"*.{suffix}")), installation, "zip")
    names = [{path.name for path in (root / TEMPLATE_DIRECTORY).iterdir()} for root in (installation, ROOT)]
    assert names[0] == names[1]
    environment = os.environ | {"PYTHONPATH": str(installation)}
    command = [sys.executable, "-c", RENDER_SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(installation)) and "<h1>&lt;script&gt;</h1>" in output
