"""Control: each site trains alone. Scores are the mean over the sites' models.

No weights are sent during training. At the end each site uploads its model, only to be scored.
"""

from collections.abc import Sequence
from dataclasses import replace

from strategies.base_client import Action
from strategies.client import SiteClient
from strategies.method import Method
from strategies.runtime.arrays import Arrays, add_prefix, require_shapes, shapes_of
from strategies.runtime.payloads import Reply, Request, Upload, confusions_in
from strategies.runtime.replies import check_confusion_only
from strategies.runtime.result import TrainedModel
from tasks.models.network import Network, build_network
from tasks.models.spec import ModelSpec

FINAL_MODEL, SEND_MODEL = "final-model", "query.model"
STORE_KEY = "model"


class LocalClient(SiteClient):
    """Trains a model that stays in the site's store."""

    def load_local_network(self, request: Request) -> Network:
        """Returns the site's network after the previous round."""
        return self.untrained(request).load(self.store.load(STORE_KEY, request.round - 1), allow_missing=True)

    def finalize_network(self, network: Network, request: Request) -> Network:
        """Returns the network in the form in which it is validated and uploaded."""
        return network

    def train_local_network(self, network: Network, request: Request) -> Upload:
        """Trains in place, and returns the round's upload without its confusion matrix."""
        return Upload(trained_windows=self.train(network, request))

    def on_train(self, request: Request) -> Upload:
        network = self.load_local_network(request)
        confusion = self.validate(self.finalize_network(network, request))
        upload = self.train_local_network(network, request)
        self.store.save(STORE_KEY, request.round, network.to_arrays())
        return replace(upload, confusion=confusion)

    def actions(self) -> dict[str, Action]:
        return super().actions() | {SEND_MODEL: self.send_model}

    def send_model(self, request: Request) -> Upload:
        """Uploads the final network and its validation counts."""
        network = self.finalize_network(self.load_local_network(request), request)
        return Upload(add_prefix(FINAL_MODEL, network.to_arrays()), confusion=self.validate(network))


class Local(Method):
    """Aggregates nothing. It exports the model of the site that recognises the most classes."""

    client: type[SiteClient] = LocalClient
    uploads: tuple[str, ...] = (FINAL_MODEL,)

    def build_initial_arrays(self) -> Arrays:
        self.untrained()  # a model that can't be built fails here, and not at every site
        return {}

    def check(self, reply: Reply) -> None:
        check_confusion_only(reply)

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        return {}

    def get_final_spec(self) -> ModelSpec:
        """Returns the spec of the networks that the clients' `finalize_network` returns."""
        return self.spec

    def finish(self) -> TrainedModel:
        spec, config = self.get_final_spec(), self.config(self.rounds_done + 1)
        shapes = shapes_of(add_prefix(FINAL_MODEL, build_network(spec, self.server.device).to_arrays()))
        replies = self.federation.ask(
            SEND_MODEL, self.arrays, config, lambda reply: require_shapes(reply.arrays, shapes)
        )
        personal = {reply.site: self.network(reply.arrays, spec, FINAL_MODEL) for reply in replies}
        validation = confusions_in(replies)
        best = max(personal, key=lambda site: int((validation[site].diagonal() > 0).sum()))
        self.federation.warn(f"Scores are the mean over the sites' own models. The exported one is {best}'s.")
        return TrainedModel(personal[best], validation, personal=personal)
