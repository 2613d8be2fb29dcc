"""The manual's links, its generated page and its notebook."""

import json
import re

import pytest
from helpers import ROOT

from fedslim.reference import PAGE, render_reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{file}#{anchor}"


def test_reference_is_current():
    assert PAGE.read_text("utf-8") == render_reference(), "run `make reference`"


def test_notebook_runs_and_saves_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in json.loads((ROOT / "docs/comparison.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    recall = names["scores"].mean()["rare_recall"]
    assert recall["relation-kd"] > 0.9 > recall["local"]
    assert (tmp_path / "runs/comparison.png").stat().st_size > 5000
