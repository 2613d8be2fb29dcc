"""A lab's node. Its node config, and never the run's settings, determines the paths that it uses."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from flwr.app import Context

from fedslim_app.lab.config import SiteConfig
from fedslim_app.site.node import Node, parse_run_settings
from fedslim_app.site.window_cache import WindowCache
from strategies.registry import get_method_name, load_method_class
from strategies.runtime.arrays import RAW_WINDOWS
from strategies.runtime.run_info import RunInfo
from strategies.settings import MethodSettings
from tasks.errors import FedslimError, ShareableError
from tasks.manifests.manifest import Entry, read_manifest, read_site_directory
from tasks.readers.names import normalize_name
from tasks.sources.selection import open_source
from tasks.sources.user_source import UserSource

STATE_RETENTION_SECONDS = 30 * 24 * 3600  # a run that is idle for longer can't be resumed
WINDOWS_FILE = "windows.safetensors"  # shared by all runs, so that disk use stays bounded
RUN_DIRECTORY_GLOB = "[0-9a-f]" * 32


def require_no_raw_uploads(strategy: str) -> None:
    """Raises ShareableError if `strategy`, a name or `module:Class`, uploads raw windows."""
    if RAW_WINDOWS in load_method_class(strategy).uploads:
        raise ShareableError(
            f"{get_method_name(strategy)} uploads the sites' raw windows, so it runs only in simulation."
        )


def _apply_site_paths(settings: MethodSettings, config: SiteConfig) -> MethodSettings:
    run_source, site_source = (
        "`data`" if section.data else f"the scenario {Path(section.scenario or '').name}"
        for section in (settings, config)
    )
    if run_source != site_source:
        raise ShareableError(f"The run is on {run_source}, but this site's config names {site_source}.")
    return settings.replace(data=config.data, scenario=config.scenario or "", data_dir=config.data_dir)


def _read_site_entries(data_path: Path, site: str) -> list[Entry]:
    if data_path.is_dir():
        return read_site_directory(data_path, site)
    entries = [
        entry for entry in read_manifest(data_path) if normalize_name(entry.site) == normalize_name(site)
    ]
    if not entries:
        raise FedslimError(f"{data_path} has no row whose site is {site}.")
    return [replace(entry, site=site) for entry in entries]


def _get_file_version(entry: Entry) -> object:
    """Returns a value that changes with the file, even if a replacement has the same size and mtime."""
    stat = entry.path.stat()
    return entry, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _remove_idle_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            if time.time() - directory.stat().st_mtime > STATE_RETENTION_SECONDS:
                shutil.rmtree(directory)


def build_lab_node(context: Context, run: RunInfo | None, cache: WindowCache) -> Node:
    """Returns the site that the node config names. A run's handshake also removes expired state."""
    if run is None:
        raise ShareableError(
            "A lab's sites must first agree on the classes. Pass "
            "`**strategies.start_arguments(grid)` to `start`."
        )
    config = SiteConfig.model_validate(context.node_config)
    settings = _apply_site_paths(parse_run_settings(run), config)
    state_directory, window_file = Path(config.state, run.run), Path(config.state, WINDOWS_FILE)
    if run.task is None:  # a run starts or resumes, perhaps with newer code
        window_file.unlink(missing_ok=True)
        _remove_idle_directories(set(Path(config.state).glob(RUN_DIRECTORY_GLOB)) - {state_directory})
        if flower_home := os.environ.get("FLWR_HOME"):  # Flower unpacks each run's code, and removes none
            _remove_idle_directories(Path(flower_home, "apps").glob("fedslim.fedslim-run.*"))
    else:
        require_no_raw_uploads(run.strategy)
    if settings.data is None:
        return Node(config.site, settings, run, open_source(settings, run.owners), cache, state_directory)
    entries = _read_site_entries(Path(settings.data), config.site)
    source = UserSource(config.site, entries, settings, run.server_has_test)
    source.fetch()
    if run.task is None:
        source.require_no_leaks()
    versions = [_get_file_version(entry) for entry in source.entries]
    return Node(config.site, settings, run, source, cache, state_directory, window_file, versions)
