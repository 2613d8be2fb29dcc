"""Distributes a source's training data over any number of sites, in blocks that share no raw sample."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tasks.data.schema_negotiation import negotiate_task_locally
from tasks.data.task import SERVER, Clip, DataSummary, Source, Splits, Task
from tasks.errors import FedslimError
from tasks.process import process_settings
from tasks.randomness import create_rng, derive_seed
from tasks.settings import DataSettings
from tasks.signal.spans import Span

MIN_BLOCK_WINDOWS = 2  # the minimum that can be split into training and validation
BLOCKS_PER_SITE_AND_CLASS = 4  # finer blocks would only cost time


class Block(NamedTuple):
    """The contiguous samples [start, stop) of a clip's recording."""

    clip: Clip
    start: int
    stop: int


def split_into_blocks(clips: Sequence[Clip], window: int, client_count: int) -> list[Block]:
    """Split every interval that holds a window into blocks of about equal length."""
    block_count = len({clip.label for clip in clips}) * client_count * BLOCKS_PER_SITE_AND_CLASS
    block_length = max(MIN_BLOCK_WINDOWS * window, sum(len(clip.span) for clip in clips) // block_count)
    blocks = []
    for clip in clips:
        offset = 0  # along the span
        for start, stop in clip.span.intervals:
            if (length := stop - start) >= window:
                offsets = np.linspace(offset, offset + length, max(length // block_length, 1) + 1).astype(int)
                blocks += [Block(clip, *edges) for edges in pairwise((offsets - offset + start).tolist())]
            offset += length
    return blocks


def assign_blocks(blocks: Sequence[Block], settings: DataSettings, client_count: int) -> list[int]:
    """Return each block's client index, drawn as `settings.partition` says. Every client gets a block."""
    # These imports take seconds, so only the server pays for them.
    with process_settings():  # flwr-datasets reads its telemetry switch when it is imported
        from datasets import Dataset
        from flwr_datasets.partitioner import DirichletPartitioner, IidPartitioner, NaturalIdPartitioner

    def partition_indices(indices: list[int], partitioner: IidPartitioner) -> list[list[int]]:
        labels = [blocks[index].clip.label for index in indices]
        conditions = [blocks[index].clip.condition for index in indices]
        partitioner.dataset = Dataset.from_dict({"index": indices, "label": labels, "condition": conditions})
        with warnings.catch_warnings(action="ignore"):
            return [partitioner.load_partition(i)[:]["index"] for i in range(partitioner.num_partitions)]

    shuffled = create_rng(settings.seed, "partition").permutation(len(blocks)).tolist()
    is_by_condition = settings.partition == "condition"
    groups = partition_indices(shuffled, NaturalIdPartitioner("condition")) if is_by_condition else [shuffled]
    max_count = min(map(len, groups)) * len(groups)
    if client_count > max_count:
        raise FedslimError(
            f"These recordings fill at most {max_count} clients without sharing samples, and `clients` is "
            f"{client_count}. Use --clients {max_count} or fewer, or a smaller `window`."
        )
    if settings.partition == "dirichlet":
        alpha, seed = settings.dirichlet_alpha, derive_seed(settings.seed, "dirichlet")
        partitioner = DirichletPartitioner(client_count, "label", alpha, min_partition_size=0, seed=seed)
        partitions = partition_indices(shuffled, partitioner)
        for partition in partitions:
            if not partition:
                partition.append(max(partitions, key=len).pop())
    elif client_count <= len(groups):
        partitions = groups  # dealt to the clients in turn
    else:
        partitions = []
        for group, clients in zip(groups, np.array_split(range(client_count), len(groups)), strict=True):
            partitions += partition_indices(group, IidPartitioner(len(clients)))
    owners = np.empty(len(blocks), int)
    for index, partition in enumerate(partitions):
        owners[partition] = index % client_count
    return owners.tolist()


class PartitionedSource(Source):
    """Pools the training clips of `source` and repartitions them over `settings.clients` sites.

    The server draws `owners`, each block's site index, once. Sites receive it with their messages.
    """

    def __init__(self, source: Source, settings: DataSettings, owners: Sequence[int] | None) -> None:
        self.source, self.settings = source, settings
        self.name, self.simulated = source.name, source.simulated
        self.drops_a_test_sensor, self.has_test = source.drops_a_test_sensor, source.has_test
        self.client_count = settings.clients or len(source.list_sites())
        self._received_owners = owners

    @cached_property
    def owners(self) -> Sequence[int]:
        """Each block's site index."""
        return self._received_owners or assign_blocks(self._blocks, self.settings, self.client_count)

    def list_sites(self) -> list[str]:
        return [f"site-{number}" for number in range(1, self.client_count + 1)]

    def fetch(self) -> None:
        self.source.fetch()

    def negotiate_task(self, summaries: Sequence[DataSummary]) -> Task:
        return self._task

    def get_splits(self, site: str, task: Task | None) -> Splits:
        if site == SERVER:
            return self.source.get_splits(SERVER, self._task)
        site_index = self.list_sites().index(site)
        blocks_by_clip = defaultdict[int, list[Block]](list)
        for index in np.flatnonzero(np.asarray(self.owners) == site_index):
            blocks_by_clip[id(self._blocks[index].clip)].append(self._blocks[index])
        pooled = self._pooled_splits
        return replace(
            pooled,
            training=[_merge_blocks(blocks) for blocks in blocks_by_clip.values()],
            test=pooled.test[site_index :: self.client_count],
            notes=pooled.notes if site_index == 0 else (),
        )

    @cached_property
    def _task(self) -> Task:
        return negotiate_task_locally(self.source, self.settings)

    @cached_property
    def _pooled_splits(self) -> Splits:
        site_splits = [self.source.get_splits(site, self._task) for site in self.source.list_sites()]
        training = [clip for splits in site_splits for clip in splits.training]
        return Splits(
            self._task.sample_rate,
            self._task.window,
            training,
            test=[clip for splits in site_splits for clip in splits.test],
            baseline=[clip for clip in training if clip.label == self._task.healthy],
            notes=tuple(note for splits in site_splits for note in splits.notes),
            digest="".join(splits.digest for splits in site_splits),
        )

    @cached_property
    def _blocks(self) -> list[Block]:
        return split_into_blocks(self._pooled_splits.training, self._task.window, self.client_count)


def _merge_blocks(blocks: Sequence[Block]) -> Clip:
    """Return the part of one clip that `blocks` cover, with its proportion of the clip's windows."""
    clip, span = blocks[0].clip, Span(tuple((block.start, block.stop) for block in blocks))
    window_count = max(round(clip.window_count * len(span) / len(clip.span)), 1)
    return replace(clip, span=span, window_count=window_count)
