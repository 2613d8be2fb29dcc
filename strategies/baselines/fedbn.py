"""FedBN (Li et al. 2021): every BatchNorm's scale, shift and statistics stay at the site.

That leaves no global model. After the last round the sites upload their BatchNorm layers once, and a
new machine gets their mean beside the shared weights. With `use-calibration` it gets the server's own
layers instead, because the shared weights were last trained with those.
"""

from collections.abc import Sequence

from torch import nn

from strategies.base_client import Action
from strategies.baselines.fedavg import FedAvg
from strategies.client import SiteClient
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, require_shapes, select_prefix, shapes_of
from strategies.runtime.payloads import Reply, Request, Upload, confusions_in
from strategies.runtime.result import TrainedModel
from tasks.models.network import Network

NORMS, SEND_NORMS = "norms", "query.norms"


def split_batch_norm_arrays(network: Network) -> tuple[Arrays, Arrays]:
    """Splits the arrays into the shared ones and those of the BatchNorm layers."""
    layer_types = (nn.BatchNorm1d, nn.BatchNorm2d)
    layer_names = {name for name, module in network.named_modules() if isinstance(module, layer_types)}
    arrays = network.to_arrays()
    norms = {name: value for name, value in arrays.items() if name.rpartition(".")[0] in layer_names}
    return {name: value for name, value in arrays.items() if name not in norms}, norms


class LocalNormsClient(SiteClient):
    """Keeps the BatchNorm arrays in the site's store, and uploads the others."""

    def load_local_network(self, request: Request) -> Network:
        """Returns the request's network with the site's BatchNorm arrays of the previous round."""
        return self.network(request).load(self.store.load(NORMS, request.round - 1), allow_missing=True)

    def on_train(self, request: Request) -> Upload:
        network = self.load_local_network(request)
        confusion = self.validate(network)
        window_count = self.train(network, request)
        shared, norms = split_batch_norm_arrays(network)
        self.store.save(NORMS, request.round, norms)
        return Upload(add_prefix(WEIGHTS, shared), window_count, confusion)

    def actions(self) -> dict[str, Action]:
        return super().actions() | {SEND_NORMS: self.send_norms}

    def send_norms(self, request: Request) -> Upload:
        """Uploads the site's BatchNorm arrays, and the validation counts of its final network."""
        network = self.load_local_network(request)
        _, norms = split_batch_norm_arrays(network)
        return Upload(add_prefix(NORMS, norms), confusion=self.validate(network))


class FedBN(FedAvg):
    """FedAvg on all arrays but those of the BatchNorm layers."""

    client = LocalNormsClient
    uploads = (WEIGHTS, NORMS)

    def prepare(self) -> None:
        shared, norms = split_batch_norm_arrays(self.untrained())
        self.shared_shapes = shapes_of(add_prefix(WEIGHTS, shared))
        self.norm_shapes = shapes_of(add_prefix(NORMS, norms))

    def check(self, reply: Reply) -> None:
        require_shapes(reply.arrays, self.shared_shapes)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        return self.calibrated(self.arrays | self.mean_of(replies), server_round)

    def finish(self) -> TrainedModel:
        config = self.config(self.rounds_done + 1)
        replies = self.federation.ask(
            SEND_NORMS, self.arrays, config, lambda reply: require_shapes(reply.arrays, self.norm_shapes)
        )
        norms = self.mean_of(replies, [select_prefix(NORMS, reply.arrays) for reply in replies])
        weights = self.arrays if self.settings.use_calibration else self.arrays | norms
        return TrainedModel(self.network(weights), confusions_in(replies))
