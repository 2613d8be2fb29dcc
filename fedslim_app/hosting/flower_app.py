"""Stages the Flower app that a launcher submits or simulates."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

STAGED_SUFFIXES = (".py", ".toml", ".md")  # code, scenarios and report templates
PROJECT = {"name": "fedslim-run", "description": "A fedslim run", "license": "Apache-2.0"}


@dataclass(frozen=True)
class FlowerApp:
    """A ServerApp and a ClientApp, each as `module:attribute`, with their run config."""

    server: str
    client: str
    config: Mapping[str, Any]
    source_paths: Sequence[Path] = ()  # modules and packages that are copied into the app

    def stage(self, directory: Path) -> Path:
        """Creates the app in `directory`, and returns that. `config` becomes the app's default run config."""
        directory.mkdir()
        for path in self.source_paths:
            if path.is_dir():
                shutil.copytree(path, directory / path.name, ignore=_list_ignored_names)
            else:
                shutil.copy(path, directory)
        # Flower requires each component to be assigned in a module of the app.
        for name, target in (("staged_server", self.server), ("staged_client", self.client)):
            module, _, attribute = target.partition(":")
            (directory / f"{name}.py").write_text(f"import {module}\n\napp = {module}.{attribute}\n")
        components = {"serverapp": "staged_server:app", "clientapp": "staged_client:app"}
        app = {"publisher": "fedslim", "components": components, "config": dict(self.config)}
        project = PROJECT | {"version": version("flwr")}  # a lab's sites compare this with their Flower
        with (directory / "pyproject.toml").open("wb") as file:
            tomli_w.dump({"project": project, "tool": {"flwr": {"app": app}}}, file)
        return directory


def _list_ignored_names(directory: str, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if name.startswith((".", "__pycache__"))
        or (Path(directory, name).is_file() and not name.endswith(STAGED_SUFFIXES))
    ]
