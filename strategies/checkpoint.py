"""Saves a method after a round, and restores it in a resumed run."""

from dataclasses import asdict
from pathlib import Path

from strategies.hooks import MethodHooks
from strategies.runtime.arrays import add_prefix, select_prefix
from strategies.runtime.migration import migrate_checkpoint
from strategies.runtime.storage import read_arrays, write_arrays
from strategies.runtime.transport import Traffic
from tasks.data.task import Task, describe_digest_changes
from tasks.errors import FedslimError
from tasks.models.spec import ModelSpec


def save_checkpoint(path: Path, method: MethodHooks) -> None:
    """Writes the method's state atomically, to a file that only its owner can read."""
    description = {
        "task": method.task.model_dump(),
        "spec": method.spec.model_dump(),
        "data": method.federation.digests,
        "details": method.details,
        "traffic": asdict(method.federation.traffic),
        "progress": asdict(method.progress) | {"notes": method.federation.notes},
    }
    arrays = add_prefix("broadcast", method.arrays) | add_prefix("state", method.state())
    write_arrays(path, arrays, description, private=True)


def load_checkpoint(path: Path, method: MethodHooks) -> None:
    """Restores a connected method. Raises FedslimError if the recordings or the task have changed."""
    arrays, description = read_arrays(path)
    federation, digests = method.federation, method.federation.digests
    description = migrate_checkpoint(description, method.task, digests)
    # An expected site may be disconnected now, and a lab's site may have joined since.
    stored_digests = (digests if method.settings.lab_sites else {}) | description["data"]
    expected = {site: stored_digests[site] for site in federation.expected_sites if site in stored_digests}
    if changes := describe_digest_changes(stored_digests, expected | digests):
        raise FedslimError(
            f"A run resumes on the data that it began with, but {'; '.join(changes)}. Start a new run."
        )
    if (stored_task := Task.model_validate(description["task"])) != method.task:
        raise FedslimError(f"The task has changed since the checkpoint, from {stored_task} to {method.task}.")
    method.arrays = select_prefix("broadcast", arrays)
    method.spec = ModelSpec.model_validate(description["spec"])
    method.details.update(description["details"])
    method.restore(select_prefix("state", arrays))
    stored_traffic = description["traffic"]
    totals = {key: stored_traffic[key] + count for key, count in asdict(federation.traffic).items()}
    federation.traffic = Traffic(**totals | {"largest_upload": stored_traffic["largest_upload"]})
    federation.notes = list(dict.fromkeys([*description["progress"].pop("notes"), *federation.notes]))
    vars(method.progress).update(description["progress"])
