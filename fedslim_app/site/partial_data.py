"""Settings for reading only some of a simulation's sites, as `--from` may."""

from tasks.data.task import SERVER
from tasks.settings import DataSettings


def allow_absent_sites(settings: DataSettings) -> DataSettings:
    """Returns settings whose `conditions` and `unseen` may name what only an absent site has, as in a lab."""
    if settings.lab_sites or not (settings.conditions or settings.unseen):
        return settings
    return settings.replace(lab_sites=SERVER)
