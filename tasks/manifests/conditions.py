"""Applies the settings `conditions` and `unseen` to a user's recordings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tasks.data.task import SERVER, TEST
from tasks.errors import resolve_choice
from tasks.manifests.manifest import Entry
from tasks.name_lists import resolve_names
from tasks.settings import DataSettings


def select_entries(entries: Sequence[Entry], settings: DataSettings) -> list[Entry]:
    """Return the entries that are used. A test recording of a site's machine is tested at that site."""
    known_tags = {tag for entry in entries for tag in _get_tags(entry)}
    selected_tags = set(resolve_names(settings.conditions, known_tags))
    unseen_tags = set(resolve_names(settings.unseen, known_tags))
    if not settings.lab_sites:  # A lab's site sees only its recordings, so a name may be another site's.
        selected_tags = {resolve_choice("condition", name, known_tags) for name in sorted(selected_tags)}
        unseen_tags = {resolve_choice("condition", name, known_tags) for name in sorted(unseen_tags)}
    entries = [
        replace(entry, held_out=True) if _get_tags(entry) & unseen_tags else entry
        for entry in entries
        if not selected_tags or _get_tags(entry) & (selected_tags | unseen_tags)
    ]
    sites_by_machine = defaultdict[str, set[str]](set)
    for entry in entries:
        if entry.site not in (SERVER, TEST) and not entry.held_out:
            sites_by_machine[entry.machine.name].add(entry.site)
    training_sites = {site for sites in sites_by_machine.values() for site in sites}

    def assign_site(entry: Entry) -> Entry:
        # If several sites have a machine of this name, the recording can't be attributed to one of them.
        if entry.site == TEST and len(sites := sites_by_machine[entry.machine.name]) == 1:
            return replace(entry, site=min(sites), held_out=True)
        if entry.site == TEST or (entry.held_out and entry.site not in training_sites):
            return replace(entry, site=TEST, held_out=True)
        return entry

    return [entry for entry in map(assign_site, entries) if settings.split == "test" or not entry.held_out]


def _get_tags(entry: Entry) -> set[str]:
    """Return the names by which the settings can select `entry`."""
    rpm = f"{entry.machine.rpm:g}" if entry.machine.rpm else ""
    return {entry.condition, entry.machine.name, rpm} - {""}
