"""Decides whether a site's directory is laid out as LABEL/[SUBDIRECTORY/]files or as MACHINE/LABEL/files."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from tasks.data.labels import get_class_key, is_healthy_label
from tasks.errors import FedslimError, format_truncated_list
from tasks.kinematics.machine import Machine
from tasks.manifests.machine_file import read_directory_machine
from tasks.readers.names import normalize_words

_FAULT_TERM = re.compile(
    r"\b(inner|outer|ball|roller|rolling|cage|bpf[io]|bsf|ftf|[ui][nm]balanc|misalign|bent|loose|worn|wear|broken"
    r"|crack|eccentric|cavitat|fault|defect|damage|fail|abnormal|anomal"
    r"|(bad|irf?|orf?|bf|brb)\b)"
)
_LOAD_TERM = re.compile(r"\b(light|heavy|low|high|slow|fast|full|half|idle|(over|no)?load|speed|rpm)\b")
_MACHINE_TERM = re.compile(
    r"\b(pump|fan|motor|compressor|gearbox|blower|machine|turbine|conveyor|mill|mixer|crusher|generator|spindle"
    r"|press|rig|asset|unit)s?\b"
)
_ADVICE = (
    "Lay it out as SITE/LABEL/files, with no level between, or as SITE/MACHINE/LABEL/files with "
    '`machine = "MACHINE"` in each machine\'s machine.toml; or list the files in a manifest.'
)


class Layout(Enum):
    """The value is the index of the label in a path that is relative to the site's directory."""

    LABELS = 0
    MACHINES = 1


@dataclass(frozen=True)
class SiteTree:
    """The directories that hold a site's recordings."""

    root: Path
    directories: frozenset[tuple[str, ...]]  # as parts relative to `root`

    @classmethod
    def from_recordings(cls, root: Path, recordings: Iterable[Path]) -> SiteTree:
        """Build the tree of the site directory `root` from the paths of its recordings."""
        return cls(root, frozenset(path.parent.relative_to(root).parts for path in recordings))

    @property
    def has_nested_fault(self) -> bool:
        """Whether a directory at the second level is named like a fault."""
        return any(map(_is_fault_name, self.get_names(1)))

    def get_names(self, level: int, parent: str | None = None) -> set[str]:
        """Return the directory names at `level`, which is 0 just below `root`, under one or any `parent`."""
        return {
            parts[level] for parts in self.directories if len(parts) > level and parent in (None, parts[0])
        }

    def get_label_keys(self, level: int) -> set[str]:
        """Return the class keys of the directory names at `level`."""
        return set(map(get_class_key, self.get_names(level)))


def infer_layouts(trees: Collection[SiteTree]) -> dict[Path, Layout]:
    """Return each site's layout by its root. Raise FedslimError if one is mixed or ambiguous.

    A site's directory names decide first, as they must in a lab, and then the other sites' labels.
    """
    layouts = {tree: _infer_from_names(tree) for tree in trees}
    top_level_labels = _collect_label_keys(layouts, Layout.LABELS)
    for tree, layout in layouts.items():
        # A site with only faults may have a subdirectory `normal`, where another site has them as labels.
        is_label_tree = tree.get_label_keys(0) <= top_level_labels and not tree.has_nested_fault
        if layout is Layout.MACHINES and is_label_tree:
            layouts[tree] = Layout.LABELS
    known_labels = _collect_label_keys(layouts, *Layout)
    fault_labels = {key for key in known_labels if not is_healthy_label(key)}
    layouts = {tree: layout or _infer_from_labels(tree, known_labels) for tree, layout in layouts.items()}
    _require_consistent_levels(layouts, fault_labels)
    return {tree.root: layout or Layout.LABELS for tree, layout in layouts.items()}


def _collect_label_keys(layouts: Mapping[SiteTree, Layout | None], *selected: Layout) -> set[str]:
    """Return the class keys of the labels at the sites that have one of the `selected` layouts."""
    pairs = [(tree, layout) for tree, layout in layouts.items() if layout in selected]
    return {key for tree, layout in pairs for key in tree.get_label_keys(layout.value)}


def _infer_from_names(tree: SiteTree) -> Layout | None:
    top_names, second_names = tree.get_names(0), tree.get_names(1)
    if is_healthy_label(tree.root.name) and not any(map(is_healthy_label, top_names | second_names)):
        raise FedslimError(f"{tree.root}: '{tree.root.name}' is a label, where a site is expected. {_ADVICE}")
    if not second_names:
        return Layout.LABELS
    label_names = sorted(name for name in top_names if is_healthy_label(name) or _is_fault_name(name))
    # A subdirectory of the healthy class, such as a load called `normal`, says nothing where it recurs.
    subdirectory_names = {
        child for name in filter(is_healthy_label, top_names) for child in tree.get_names(1, name)
    }
    if any(_LOAD_TERM.search(normalize_words(name)) for name in second_names) and not tree.has_nested_fault:
        subdirectory_names |= second_names
    healthy_paths = sorted(
        parts[: level + 1]
        for parts in tree.directories
        for level, name in enumerate(parts)
        if level and is_healthy_label(name) and parts[0] not in label_names and name not in subdirectory_names
    )
    declared_machines = {name for name in top_names if _is_declared_machine(tree, name)}
    # Where a machine's name is also a fault's, as `ball-1` may be, its labels decide.
    machine_names = sorted(
        declared_machines
        | {parts[0] for parts in healthy_paths if len(parts) == 2}
        | {name for name in top_names if _has_healthy_and_fault(tree.get_names(1, name) - subdirectory_names)}
    )
    if machine_names:
        if conflicts := [name for name in label_names if name not in machine_names]:
            raise FedslimError(
                f"{tree.root}: '{machine_names[0]}' holds labels, as a machine does, but '{conflicts[0]}' "
                f"beside it is a label. {_ADVICE}"
            )
        _require_no_deeper_labels(tree, [parts for parts in healthy_paths if parts[0] not in machine_names])
        return Layout.MACHINES
    _require_no_deeper_labels(tree, healthy_paths)
    if label_names:
        return Layout.LABELS
    return Layout.MACHINES if tree.has_nested_fault and _has_machine_names(tree) else None


def _require_no_deeper_labels(tree: SiteTree, healthy_paths: list[tuple[str, ...]]) -> None:
    if healthy_paths:
        *parents, label = healthy_paths[0]
        raise FedslimError(
            f"{tree.root}: the label '{label}' is {len(parents)} levels below the site, under "
            f"'{'/'.join(parents)}', and only one level can be a machine. {_ADVICE}"
        )


def _infer_from_labels(tree: SiteTree, known_labels: set[str]) -> Layout | None:
    return next((layout for layout in Layout if tree.get_label_keys(layout.value) & known_labels), None)


def _require_consistent_levels(layouts: Mapping[SiteTree, Layout | None], fault_labels: set[str]) -> None:
    """Refuse a site where the default, labels at the top level, has evidence against it."""
    for tree, layout in layouts.items():
        top_keys, second_keys = tree.get_label_keys(0), tree.get_label_keys(1)
        is_ambiguous = layout is Layout.MACHINES and bool(top_keys & fault_labels)
        if layout is None:
            others = [other for other in layouts if other is not tree]
            shares_only_second_level = (
                any(second_keys == other.get_label_keys(1) for other in others if not layouts[other])
                and len(second_keys) > 1
                and not any(top_keys & other.get_label_keys(0) for other in others)
            )
            is_ambiguous = _has_machine_names(tree) or tree.has_nested_fault or shares_only_second_level
        if is_ambiguous:
            top, second = (format_truncated_list(sorted(tree.get_names(level)), 4) for level in (0, 1))
            raise FedslimError(f"{tree.root}: the labels could be {top}, or else {second}. {_ADVICE}")


def _is_fault_name(name: str) -> bool:
    """Return whether `name` reads as a fault: `outer-race` and `motor fault` do, `ball-mill` does not."""
    text = normalize_words(name)
    fault_positions = [match.start() for match in _FAULT_TERM.finditer(text)]
    is_fault = bool(fault_positions) and not is_healthy_label(name)
    return is_fault and not _MACHINE_TERM.search(text, fault_positions[-1])


def _has_healthy_and_fault(names: Collection[str]) -> bool:
    return any(map(is_healthy_label, names)) and any(map(_is_fault_name, names))


def _has_machine_names(tree: SiteTree) -> bool:
    return all(_MACHINE_TERM.search(normalize_words(name)) for name in tree.get_names(0))


def _is_declared_machine(tree: SiteTree, name: str) -> bool:
    """Return whether the directory `name` has subdirectories, and a machine.toml that gives it that name."""
    if not tree.get_names(1, name):
        return False
    return get_class_key(read_directory_machine(tree.root / name, Machine()).name) == get_class_key(name)
