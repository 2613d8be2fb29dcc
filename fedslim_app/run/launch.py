"""Starts a run on an engine, shows its progress, and ends with the run's true status."""

from collections.abc import Callable, Mapping
from pathlib import Path

from fedslim_app.hosting.flower_app import FlowerApp
from fedslim_app.results.progress import ProgressCallback, ProgressMonitor
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.run.parent_run import ParentRun
from fedslim_app.settings import LaunchSettings, RunSettings
from strategies.registry import get_settings_class
from strategies.runtime.migration import migrate_overrides
from strategies.settings import normalize_settings
from tasks.errors import FedslimError
from tasks.files import read_json
from tasks.name_lists import split_names
from tasks.plugins import find_modules_to_bundle, is_class_path, load_class
from tasks.process import process_settings

# Executes a run, and polls the monitor meanwhile.
type Engine = Callable[[RunSettings, ProgressMonitor], None]
LOG_TAIL_LINE_COUNT = 12


def resolve_run_settings(
    overrides: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> RunSettings:
    """Validates `overrides` over an engine's `defaults`, and sets `out` to an available directory.

    A resumed run takes its other settings from that directory, and a run with `from-run` from its parent.
    """
    overrides, launch = normalize_settings(overrides), LaunchSettings.select(overrides)
    if overrides.get("scenario") and overrides.get("data"):
        raise FedslimError(f"Give scenario={overrides['scenario']} or data={overrides['data']}, not both.")
    if not launch.resume:
        settings = (
            ParentRun(launch.from_run).resolve_child_settings(overrides, defaults or {})
            if launch.from_run
            else RunSettings.resolve({**(defaults or {}), **overrides})
        )
        directory = RunDirectory.from_settings(settings)
        directory.require_available(resume=False)
    elif launch.out:
        directory = RunDirectory(launch.out)
        directory.require_available(resume=True)
        settings = _resolve_resumed_settings(directory, overrides)
    else:
        raise FedslimError("--resume needs --out, the directory of the run to resume.")
    if is_class_path(settings.method.model):
        from torch import nn

        load_class(settings.method.model, nn.Module)
    return settings.replace_output_directory(directory.path)


def _resolve_resumed_settings(directory: RunDirectory, overrides: Mapping[str, object]) -> RunSettings:
    """Returns the stored run's settings. Raises FedslimError if `overrides` would change its model."""
    stored = directory.read_settings()
    overrides = migrate_overrides(overrides, read_json(directory.settings))
    explicit_keys = [*split_names(stored.get("student-keys")), *overrides]
    stored |= get_settings_class(stored["strategy"]).record_explicit_keys(explicit_keys)
    settings = RunSettings.resolve(RunSettings.select(stored | overrides).run_config() | overrides)
    directory.require_same_settings(settings.run_config())
    return settings


def describe_start(settings: RunSettings) -> str:
    """Returns the first line of a run's progress, which names its output directory."""
    data_name = Path(settings.method.data or settings.method.scenario).name
    return f"{settings.launch.strategy} on {data_name}, into {settings.launch.out}"


def build_flower_app(settings: RunSettings) -> FlowerApp:
    """Returns the ServerApp and ClientApp with the run config, and any custom modules that they need."""
    modules = find_modules_to_bundle(settings.class_paths)
    return FlowerApp(
        "fedslim_app.server_app:app", "fedslim_app.client_app:app", settings.run_config(), modules
    )


def launch_run(
    overrides: Mapping[str, object],
    engine: Engine,
    show: ProgressCallback,
    defaults: Mapping[str, object] | None = None,
) -> RunDirectory:
    """Runs on `engine` unless the run has finished. Raises FedslimError if the run fails."""
    with process_settings():
        settings = resolve_run_settings(overrides, defaults)
        directory = RunDirectory.from_settings(settings)
        if directory.result.exists():
            return directory
        show(describe_start(settings))
        try:
            with directory.lock_for_launcher(resume=settings.launch.resume):
                monitor = ProgressMonitor(directory, show)
                engine(settings, monitor)
        except KeyboardInterrupt:
            if directory.checkpoint.exists():
                show(f"Stopped. To continue, add --resume --out {directory.path}")
            raise
    # The result alone proves nothing: another run may have taken the directory first.
    if monitor.last_event is None or monitor.last_event["kind"] != "finished":
        raise FedslimError(monitor.last_event["text"] if monitor.last_event else _format_log_tail(directory))
    return directory


def _format_log_tail(directory: RunDirectory) -> str:
    lines = directory.log.read_text(errors="replace").strip().splitlines() if directory.log.exists() else []
    return "\n".join(
        [f"Flower ended before the run did. From {directory.log}:", *lines[-LOG_TAIL_LINE_COUNT:]]
    )
