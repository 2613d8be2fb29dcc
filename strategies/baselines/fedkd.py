"""FedKD (Wu et al. 2022): a private mentor and a shared mentee teach each other. Updates are low-rank."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn import functional

from strategies.baselines.fedavg import FedAvg
from strategies.client import SiteClient
from strategies.runtime.arrays import (
    WEIGHTS,
    Arrays,
    InvalidReplyError,
    Shapes,
    add_prefix,
    require_shapes,
    select_prefix,
    shapes_of,
)
from strategies.runtime.payloads import Reply, Request, Upload
from tasks.models.network import Network
from tasks.training.loop import Batch

UPDATE, MENTOR = "update", "mentor"
FIRST_ENERGY, LAST_ENERGY = 0.95, 0.98  # the fraction that the SVD keeps in the first and the last round
MIN_TASK_LOSS = 1.0  # floors the divisor of the distillation terms, which would otherwise dominate


def compress_update(update: Arrays, energy: float) -> Arrays:
    """Replaces each array of two or more axes by the factors `name:left` and `name:right`, if smaller.

    Their rank is the lowest that keeps the fraction `energy` of the squared singular values.
    """
    compressed = dict(update)
    for name, value in update.items():
        if value.ndim > 1:
            left, singular, right = np.linalg.svd(value.reshape(len(value), -1), full_matrices=False)
            energies = np.cumsum(singular**2)
            rank = int(np.searchsorted(energies, energy * energies[-1])) + 1
            if rank * (len(left) + right.shape[1]) < value.size:
                del compressed[name]
                compressed[f"{name}:left"] = left[:, :rank] * singular[:rank]
                compressed[f"{name}:right"] = right[:rank]
    return compressed


def decompress_update(compressed: Arrays, shapes: Shapes) -> Arrays:
    """Multiplies out the factors of `compress_update`. Raises InvalidReplyError unless they give `shapes`."""
    update = {name: compressed[name] for name in shapes if name in compressed}
    try:
        for name in shapes.keys() - update.keys():
            update[name] = (compressed[f"{name}:left"] @ compressed[f"{name}:right"]).reshape(shapes[name])
    except (KeyError, ValueError) as error:
        raise InvalidReplyError(f"sent factors of '{name}' that do not fit the model ({error})") from None
    require_shapes(update, shapes)
    return update


def compute_mutual_loss(mentor: Network, mentee: Network, batch: Batch) -> Tensor:
    """Returns both cross-entropies, plus the features' MSE and both KL divergences divided by their sum."""
    mentor_encoding, mentee_encoding = mentor.encode(batch.samples), mentee.encode(batch.samples)
    mentor_output = mentor.head(*mentor_encoding).log_softmax(1)
    mentee_output = mentee.head(*mentee_encoding).log_softmax(1)
    task_loss = functional.nll_loss(mentor_output, batch.labels) + functional.nll_loss(
        mentee_output, batch.labels
    )
    distillation_loss = functional.mse_loss(mentor_encoding[0], mentee_encoding[0])
    for output, target in ((mentor_output, mentee_output), (mentee_output, mentor_output)):
        divergence = functional.kl_div(output, target.detach(), reduction="batchmean", log_target=True)
        distillation_loss = distillation_loss + divergence
    return task_loss + distillation_loss / task_loss.detach().clamp(min=MIN_TASK_LOSS)


class MentoredClient(SiteClient):
    """Trains the broadcast mentee with a mentor from the site's store, and uploads the mentee's update."""

    def on_train(self, request: Request) -> Upload:
        mentee, mentor = self.network(request), self.network(request)
        mentor.load(self.store.load(MENTOR, request.round - 1), allow_missing=True).train()
        confusion = self.validate(mentee)
        groups = [([*mentor.parameters(), *mentee.parameters()], self.get_learning_rate(request))]
        window_count = self.train(mentee, request, partial(compute_mutual_loss, mentor), groups=groups)
        self.store.save(MENTOR, request.round, mentor.to_arrays())
        initial, last_index = select_prefix(WEIGHTS, request.arrays), max(self.settings.rounds - 1, 1)
        energy = FIRST_ENERGY + (LAST_ENERGY - FIRST_ENERGY) * (request.round - 1) / last_index
        update = {name: value - initial[name] for name, value in mentee.to_arrays().items()}
        return Upload(add_prefix(UPDATE, compress_update(update, energy)), window_count, confusion)


class FedKD(FedAvg):
    """Adds the mean of the sites' compressed updates to the shared mentee."""

    client = MentoredClient
    uploads = (UPDATE,)

    def _read_update(self, reply: Reply) -> Arrays:
        shapes = shapes_of(select_prefix(WEIGHTS, self.arrays))
        return decompress_update(select_prefix(UPDATE, reply.arrays), shapes)

    def check(self, reply: Reply) -> None:
        self._read_update(reply)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        update = self.mean_of(replies, [self._read_update(reply) for reply in replies])
        weights = {name: value + update[name] for name, value in self.arrays.items()}
        return self.calibrated(weights, server_round)
