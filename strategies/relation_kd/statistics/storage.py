"""The statistics that a run stores, so that a later run need not request them again."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from strategies.runtime.arrays import Arrays
from strategies.runtime.migration import migrate_statistics
from strategies.runtime.storage import read_arrays, write_arrays
from tasks.data.task import SERVER, DataSummary, Task
from tasks.diagnosis.pooling import AggregatedStatistics
from tasks.diagnosis.statistics import Statistics
from tasks.errors import FedslimError
from tasks.models.discriminant import HeadSettings


@dataclass(frozen=True)
class SiteRecord:
    """All that the first stage has from one site, or from the server's recordings.

    `statistics.classes` names the class axis and `task.sensors` the sensor axis. A record thus stays valid
    when other sites change the task, and `translate_record` reindexes it by those names.
    """

    task: Task
    statistics: Statistics
    summary: DataSummary  # at the task's rate and window
    native_summary: (
        DataSummary  # at the site's rate and window, in its spelling; tasks are negotiated from it
    )
    has_unlisted_recordings: bool = False  # the statistics cover recordings that have no stored id


@dataclass(frozen=True)
class StoredStatistics:
    """The content of statistics.safetensors: a record for each site, all indexed by `task`."""

    task: Task
    server_has_test: bool
    records: Mapping[str, SiteRecord]

    def aggregate(self, settings: HeadSettings) -> AggregatedStatistics:
        """Pools the records. The server's is included only if it covers a calibration set."""
        statistics = {
            site: record.statistics
            for site, record in self.records.items()
            if site != SERVER or record.statistics.moments
        }
        return AggregatedStatistics.from_site_statistics(statistics, self.task, settings)

    def write(self, path: Path) -> None:
        """Writes a file that only its owner can read."""
        arrays = {
            f"{site_index}/{name}": value
            for site_index, record in enumerate(self.records.values())
            for name, value in record.statistics.to_arrays().items()
        }
        sites = [
            {
                "site": site,
                "classes": record.statistics.classes,
                "summary": record.summary.model_dump(mode="json"),
                "own_terms": record.native_summary.model_dump(mode="json"),
                "has_unlisted_recordings": record.has_unlisted_recordings,
            }
            for site, record in self.records.items()
        ]
        description = {
            "task": self.task.model_dump(),
            "server_has_test": self.server_has_test,
            "sites": sites,
        }
        write_arrays(path, arrays, description, private=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a file of any format. Raises FedslimError if it is corrupt."""
        arrays, description = read_arrays(path)
        try:
            task, sites = Task.model_validate(description["task"]), migrate_statistics(description)["sites"]
            arrays_by_site: list[Arrays] = [{} for _ in sites]
            for key, value in arrays.items():
                site_index, _, name = key.partition("/")
                arrays_by_site[int(site_index)][name] = value
            records = {
                entry["site"]: SiteRecord(
                    task,
                    Statistics.from_arrays(entry["classes"], len(task.sensors), site_arrays),
                    DataSummary.model_validate(entry["summary"]),
                    DataSummary.model_validate(entry["own_terms"]),
                    entry["has_unlisted_recordings"],
                )
                for entry, site_arrays in zip(sites, arrays_by_site, strict=True)
            }
            return cls(task, description["server_has_test"], records)
        except (LookupError, ValueError, TypeError) as error:
            raise FedslimError(f"{path} holds invalid statistics ({error}). Start a fresh run.") from error
