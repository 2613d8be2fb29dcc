"""The run that `--from` names: the settings that a new run inherits, and the available recordings."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from fedslim_app.results.run_directory import RunDirectory, describe_setting_changes
from fedslim_app.settings import LaunchSettings, RunSettings
from fedslim_app.site.partial_data import allow_absent_sites
from strategies.registry import DEFAULT_STRATEGY
from strategies.relation_kd.statistics.storage import StoredStatistics
from strategies.settings import normalize_settings
from tasks.data.labels import get_class_key
from tasks.data.task import SERVER, TEST, Source
from tasks.errors import FedslimError, resolve_choice
from tasks.manifests.conditions import select_entries
from tasks.manifests.manifest import Entry, read_manifest
from tasks.models.discriminant import HeadSettings
from tasks.name_lists import join_names, resolve_names, split_names
from tasks.settings import DataSettings
from tasks.sources.selection import open_server_source
from tasks.sources.user_source import UserSource

INHERITED_KEYS = {*DataSettings.list_keys(), *HeadSettings.list_keys(), "int8"} - {"lab-sites"}
# The inherited keys that determine the statistics. The others locate recordings, or act only at the server.
FROZEN_KEYS = {*DataSettings.list_keys(), "noised-copies"} - {
    *("lab-sites", "scenario", "data", "data-dir", "sample-rate", "rare-classes")
}
FRESH_RUN_ADVICE = "Start a fresh run, without --from."


class ParentRun:
    """A finished run of the default method, opened read-only. Raises FedslimError for any other `path`."""

    def __init__(self, path: str) -> None:
        self.directory = directory = RunDirectory(path)
        if not directory.result.is_file():
            advice = " Finish it first, with --resume." if directory.checkpoint.exists() else ""
            raise FedslimError(f"--from needs a finished run, but {path} has no result.json.{advice}")
        self.result, self.settings = directory.read_result(), directory.read_settings()
        if (strategy := self.settings["strategy"]) != DEFAULT_STRATEGY:
            raise FedslimError(
                f"--from needs a run of {DEFAULT_STRATEGY}, but {path} has strategy={strategy}. "
                + FRESH_RUN_ADVICE
            )
        if not directory.statistics.exists():
            raise FedslimError(
                f"--from needs {directory.statistics.name}, but {path}, a run of format "
                f"{self.result['format_version']}, has none. {FRESH_RUN_ADVICE}"
            )

    @cached_property
    def statistics(self) -> StoredStatistics:
        """The content of the run's statistics.safetensors."""
        return StoredStatistics.read(self.directory.statistics)

    def resolve_child_settings(
        self, overrides: Mapping[str, object], defaults: Mapping[str, object]
    ) -> RunSettings:
        """Returns the new run's settings: `overrides`, over the engine's `defaults`, over this run's."""
        inherited = normalize_settings(
            {key: value for key, value in self.settings.items() if key in INHERITED_KEYS}
        )
        source_key, other_key = ("data", "scenario") if "data" in inherited else ("scenario", "data")
        if other_key in overrides:
            raise FedslimError(
                f"{self.directory.path} has {source_key}={inherited[source_key]}, so --from rejects "
                f"{other_key}={overrides[other_key]}."
            )
        if (strategy := overrides.get("strategy", DEFAULT_STRATEGY)) != DEFAULT_STRATEGY:
            raise FedslimError(
                f"--from needs strategy={DEFAULT_STRATEGY}, not {strategy}. {FRESH_RUN_ADVICE}"
            )
        defaults = {key: value for key, value in defaults.items() if key != other_key}
        site_lists = {
            "replace-sites": join_names(self._resolve_sites(str(overrides.get("replace-sites", "")))),
            "drop-sites": join_names(self._list_dropped_sites(overrides)),
        }
        settings = RunSettings.resolve({**inherited, **defaults, "student": False, **overrides, **site_lists})
        self.require_compatible_settings(settings)
        return settings

    def resolve_site_settings(self, launch: LaunchSettings) -> tuple[list[str], list[str]]:
        """Returns the sites that `drop-sites` and `replace-sites` name, in this run's spelling."""
        return self._resolve_sites(launch.drop_sites), self._resolve_sites(launch.replace_sites)

    def _resolve_sites(self, names: str | None) -> list[str]:
        known_sites = [*self.statistics.records, *split_names(self.settings.get("drop-sites"))]
        return [resolve_choice("site", site, known_sites) for site in resolve_names(names, known_sites)]

    def _list_dropped_sites(self, overrides: Mapping[str, object]) -> list[str]:
        """Lists the sites to exclude. One that was dropped before stays excluded until it is named again."""
        newly_dropped = self._resolve_sites(str(overrides.get("drop-sites", "")))
        if not self.statistics.records.keys() - {SERVER, *newly_dropped}:
            raise FedslimError(f"drop-sites={join_names(newly_dropped)} leaves no site. {FRESH_RUN_ADVICE}")
        named_sites = {site.casefold() for site in split_names(str(overrides.get("lab-sites", "")))}
        if "data" in overrides:
            entries = self._read_entries(Path(str(overrides["data"])).expanduser())
            named_sites |= {entry.site.casefold() for entry in entries}
        names_all_sites = "scenario" in overrides and not named_sites
        dropped_before = () if names_all_sites else split_names(self.settings.get("drop-sites"))
        still_dropped = [site for site in dropped_before if site.casefold() not in named_sites]
        return list(dict.fromkeys([*still_dropped, *newly_dropped]))

    def require_compatible_settings(self, settings: RunSettings) -> None:
        """Raises FedslimError if `settings` would invalidate the stored statistics, or write in this run."""
        run_config, output_path = settings.run_config(), Path(settings.launch.out or "runs").resolve()
        if run_config["student"] is True:
            raise FedslimError(f"student=true can't train from stored statistics. {FRESH_RUN_ADVICE}")
        if changes := describe_setting_changes(self.settings, run_config, FROZEN_KEYS):
            raise FedslimError(
                f"--from needs the earlier run's settings, but {'; '.join(changes)}. {FRESH_RUN_ADVICE}"
            )
        dropped_sites, replaced_sites = self.resolve_site_settings(settings.launch)
        if conflicts := set(dropped_sites).intersection(replaced_sites):
            raise FedslimError(f"`replace-sites` names {min(conflicts)}, which `drop-sites` excludes.")
        if SERVER in dropped_sites:
            raise FedslimError(f"`drop-sites` can't name '{SERVER}'. Use `replace-sites` for its recordings.")
        if output_path.is_relative_to(self.directory.path.resolve()):
            raise FedslimError(
                f"--out {output_path} must be outside {self.directory.path}, which is read-only."
            )

    def _read_entries(self, path: Path) -> list[Entry]:
        """Reads a manifest or directory. It may be empty, and this run's `data` may have been deleted."""
        is_deleted = not path.exists() and str(path.absolute()) == self.settings["data"]
        return [] if is_deleted or (path.is_dir() and not any(path.iterdir())) else read_manifest(path)

    def open_source(self, child: RunSettings, *, check_leaks: bool = True) -> Source:
        """Opens the available recordings of a run from this one, if any. A dropped site's are never read."""
        settings = child.method
        dropped_sites, replaced_sites = self.resolve_site_settings(child.launch)
        if settings.data is None or settings.clients or settings.partition:
            return open_server_source(settings)
        entries = self._read_entries(path := Path(settings.data))
        entries = [entry for entry in entries if not settings.lab_sites or entry.site in (SERVER, TEST)]
        # While the test set is the server's, a new site holds nothing out, like the stored ones.
        has_test = self.statistics.server_has_test or any(entry.site == TEST for entry in entries)
        data_settings = allow_absent_sites(settings)
        entries = [
            entry for entry in select_entries(entries, data_settings) if entry.site not in dropped_sites
        ]
        lost_classes = self._find_exclusive_classes({*dropped_sites, *replaced_sites})
        lost_classes -= {get_class_key(entry.label) for entry in entries if not entry.held_out}
        entries = [
            entry for entry in entries if entry.site != TEST or get_class_key(entry.label) not in lost_classes
        ]
        source = UserSource(path.stem, entries, data_settings, has_test)
        if not settings.lab_sites and (absent_sites := set(replaced_sites) - {*source.list_sites(), SERVER}):
            raise FedslimError(
                f"`replace-sites` names {min(absent_sites)}, but {path} has no recording of it. "
                "To remove a site, use `drop-sites`."
            )
        source.fetch()
        if check_leaks:
            source.require_no_leaks()
        return source

    def _find_exclusive_classes(self, sites: set[str]) -> set[str]:
        """Returns the keys of the stored classes that no site outside `sites` trained on."""
        keys_inside, keys_outside = set[str](), set[str]()
        for site, record in self.statistics.records.items():
            keys = keys_inside if site in sites else keys_outside
            keys.update(map(get_class_key, record.summary.distinct_windows))
        return keys_inside - keys_outside


def list_simulated_sites(source: Source, settings: RunSettings) -> list[str]:
    """Lists the sites that get a node in a simulation."""
    dropped_sites = resolve_names(settings.launch.drop_sites, source.list_sites())
    return [site for site in source.list_sites() if site not in dropped_sites]
