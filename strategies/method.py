"""The server side of a method that trains a network."""

from collections.abc import Sequence

from strategies.base import BaseMethod
from strategies.client import SiteClient
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, average_models, select_prefix
from strategies.runtime.payloads import EVALUATE, SPEC, Reply, confusions_in
from strategies.runtime.replies import check_confusion_only
from strategies.runtime.result import TrainedModel
from tasks.errors import FedslimError
from tasks.models.network import Network, build_network
from tasks.models.spec import ModelSpec
from tasks.models.tensors import Windows
from tasks.randomness import derive_seed
from tasks.scores import ConfusionMatrix
from tasks.training import loop


class Method(BaseMethod):
    """A federated method that trains a network: `FedProx(proximal_mu=0.1, local_epochs=5)`.

    A subclass implements `aggregate`, and may override any other hook of `MethodHooks`. It sets `client` if
    its sites do more than train the weights, and `Settings` if it has further options.
    """

    client: type[SiteClient] = SiteClient

    def build_initial_arrays(self) -> Arrays:
        """Returns the seeded initial weights."""
        return add_prefix(WEIGHTS, self.untrained().to_arrays())

    def finish(self) -> TrainedModel:
        """Returns the last round's weights as the model, validated at the sites."""
        network = self.network(self.arrays)
        return TrainedModel(network, self.evaluate_at_sites(network))

    def untrained(self) -> Network:
        """Builds the network with the seeded initial weights."""
        return build_network(self.spec, self.server.device, derive_seed(self.settings.seed, "weights"))

    def network(self, arrays: Arrays, spec: ModelSpec | None = None, prefix: str = WEIGHTS) -> Network:
        """Builds the network of `spec`, by default the method's, from the arrays under `prefix`."""
        return build_network(spec or self.spec, self.server.device).load(select_prefix(prefix, arrays))

    def mean_of(self, replies: Sequence[Reply], models: Sequence[Arrays] | None = None) -> Arrays:
        """Averages the replies' weights by window count, and returns the mean under WEIGHTS.

        `models`, if given, is averaged instead. It has unprefixed arrays for each reply.
        """
        models = models or [select_prefix(WEIGHTS, reply.arrays) for reply in replies]
        window_counts = [reply.examples for reply in replies]
        return add_prefix(
            WEIGHTS, average_models(models, window_counts, [reply.sensors for reply in replies])
        )

    def evaluate_at_sites(self, network: Network) -> dict[str, ConfusionMatrix]:
        """Returns the network's confusion matrix on each site's validation windows."""
        weights = add_prefix(WEIGHTS, network.to_arrays())
        return confusions_in(
            self.federation.ask(EVALUATE, weights, {SPEC: network.spec}, check_confusion_only)
        )

    def get_calibration_windows(self, *, labelled: bool, hint: str = "") -> Windows:
        """Returns the server's training windows. Raises FedslimError, ending with `hint`, if it has none."""
        windows = self.server.training.labelled if labelled else self.server.training
        if not len(windows):
            raise FedslimError(
                f"{self.name} needs a {'labelled ' if labelled else ''}calibration set, and the server has "
                f"none. List recordings that every site may see under the site `server`{hint}."
            )
        return windows

    def train_at_server(
        self,
        network: Network,
        windows: Windows,
        server_round: int,
        steps: int,
        loss: loop.Loss = loop.compute_cross_entropy,
        learning_rate: float | None = None,
    ) -> Arrays:
        """Trains the network in place, by default at the round's learning rate, and returns its weights."""
        settings = self.settings
        generator = loop.torch_generator(settings.seed, "server", server_round)
        rate = learning_rate or loop.compute_learning_rate(settings, (server_round - 1) / settings.rounds)
        result = loop.train_network(
            network, windows, settings, generator, steps=steps, learning_rate=rate, loss=loss
        )
        self.federation.traffic.trained_windows += result.window_count
        return add_prefix(WEIGHTS, network.to_arrays())
