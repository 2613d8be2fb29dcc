"""Chooses the source of recordings that the settings describe."""

from collections.abc import Sequence
from pathlib import Path

from tasks.data.partition import PartitionedSource
from tasks.data.task import SERVER, TEST, Source
from tasks.errors import FedslimError
from tasks.manifests.manifest import read_manifest
from tasks.name_lists import split_names
from tasks.scenarios import load_scenario
from tasks.settings import DataSettings
from tasks.sources.rigs_source import RigsSource
from tasks.sources.scenario_source import ScenarioSource
from tasks.sources.user_source import UserSource


def open_source(
    settings: DataSettings, owners: Sequence[int] | None = None, *, check_leaks: bool = False
) -> Source:
    """Open a scenario or the user's recordings.

    `owners` is a partition that the server has already drawn. With `check_leaks`, every recording is read
    now, and duplicates that would invalidate the scores raise FedslimError.
    """
    source: Source
    if settings.data is None:
        scenario = load_scenario(settings.scenario)
        source = RigsSource(scenario, settings) if scenario.rigs else ScenarioSource(settings)
    else:
        source = UserSource(Path(settings.data).stem, read_manifest(Path(settings.data)), settings)
        if check_leaks:
            source.require_no_leaks()
    require_training_site(source, str(settings.data))
    if settings.partition or (settings.clients and not is_site_generator(source)):
        return PartitionedSource(source, settings, owners)
    return source


def require_training_site(source: Source, location: str) -> None:
    """Raise FedslimError, naming `location`, if only the server holds recordings."""
    if not source.list_sites():
        raise FedslimError(f"{location} lists no site besides `{SERVER}` and `{TEST}`.")


def is_site_generator(source: Source) -> bool:
    """Return whether the source simulates a site for each of `clients`, so needs no repartitioning."""
    return isinstance(source, ScenarioSource) and source.simulated


def open_server_source(settings: DataSettings) -> Source:
    """Open what the server may read: everything in a simulation, and in a lab only its recordings."""
    sites = split_names(settings.lab_sites)
    if not sites:
        source = open_source(settings, check_leaks=True)
        source.fetch()  # once, before several sites try to download the same file
        return source
    if settings.data is None:
        source = open_source(settings)
        if set(source.list_sites()) != set(sites):
            raise FedslimError(
                f"The sites of {source.name} are {', '.join(source.list_sites())}, but the lab's are "
                f"{', '.join(sites)}."
            )
        return source
    if settings.partition or settings.clients:
        raise FedslimError(
            f"`clients` is {settings.clients} and `partition` is {settings.partition}, but a lab's sites "
            "keep their recordings, so both must be unset."
        )
    path = Path(settings.data)
    entries = [] if path.is_dir() and not any(path.iterdir()) else read_manifest(path)
    source = UserSource(path.stem, [entry for entry in entries if entry.site in (SERVER, TEST)], settings)
    source.require_no_leaks()
    return source
