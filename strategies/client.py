"""The site side of a method: a `NumPyClient` that trains the broadcast weights and returns them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from strategies.base_client import Action, BaseClient, Parameters
from strategies.runtime.arrays import WEIGHTS, Arrays, add_prefix, select_prefix, shapes_of
from strategies.runtime.flower_internals import KEY_CLIPPING_NORM, KEY_NORM_BIT
from strategies.runtime.payloads import (
    ARRAY_NAMES,
    PARAMETERS,
    SPEC,
    Config,
    Request,
    Upload,
    encode_confusion,
)
from strategies.runtime.records import decode_model
from strategies.runtime.storage import SiteStore
from strategies.settings import MethodSettings
from tasks.errors import FedslimError
from tasks.models.batch_inference import compute_logits, evaluate_network
from tasks.models.network import Network, build_network
from tasks.models.spec import ModelSpec, build_model_spec
from tasks.randomness import derive_seed
from tasks.scores import ConfusionMatrix, compute_confusion_matrix
from tasks.training import loop
from tasks.training.device import prepare_device
from tasks.training.optimiser import ParameterGroup
from tasks.training.site_data import SiteData


class SiteClient(BaseClient):
    """Trains and evaluates on one site's windows, for one message. Lasting state belongs in `store`.

    The hooks are `loss` for what is minimised, `on_train` for what is uploaded, and `actions` for further
    message types.
    """

    is_trainer = True

    def __init__(self, site: SiteData, settings: MethodSettings, store: SiteStore) -> None:
        super().__init__(site, settings, store)
        prepare_device(settings)  # in this thread, which need not be the one that drew the windows
        self._train_loss = 0.0

    # Hooks.

    def on_train(self, request: Request) -> Upload:
        """Validates the round's model, trains it, and uploads its weights."""
        network = self.network(request)
        confusion = self.validate(network)
        window_count = self.train(network, request, self.loss(network, request))
        return Upload(add_prefix(WEIGHTS, network.to_arrays()), window_count, confusion)

    def loss(self, network: Network, request: Request) -> loop.Loss:
        """Returns the function to minimise. FedProx's term is added if the server sent `proximal-mu`."""
        mu = float(request.config.get("proximal-mu", 0))
        return build_proximal_loss(network, mu) if mu else loop.compute_cross_entropy

    def actions(self) -> dict[str, Action]:
        """Returns the handler of each message type other than `train` and `evaluate`."""
        return super().actions() | {PARAMETERS: self.upload_initial_weights}

    # Helpers for the hooks.

    @property
    def examples(self) -> int:
        """The number of training windows."""
        return len(self.site.training)

    def network(self, request: Request, prefix: str = WEIGHTS, key: str = SPEC) -> Network:
        """Builds the network from the request's spec under `key` and its arrays under `prefix`."""
        network = build_network(self.get_spec(request, key), self.site.device)
        weights = select_prefix(prefix, request.arrays)
        shapes = {name: tuple(value.shape) for name, value in network.get_state_tensors().items()}
        if mismatches := set(shapes_of(weights).items()) ^ set(shapes.items()):
            raise FedslimError(
                f"The arrays that were sent don't fit the {network.spec.model} model at "
                f"{min(mismatches)[0]!r}. Take the initial ones from `strategies.start_arguments`."
            )
        return network.load(weights)

    def untrained(self, request: Request) -> Network:
        """Builds the network with the seeded initial weights, which are the same at every site."""
        seed = derive_seed(self.settings.seed, "weights")
        return build_network(self.get_spec(request), self.site.device, seed)

    def train(
        self,
        network: Network,
        request: Request,
        loss: loop.Loss = loop.compute_cross_entropy,
        *,
        groups: Sequence[ParameterGroup] | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> int:
        """Trains in place for `step_count` steps, and returns how many windows passed through the optimiser.

        `groups` pairs parameters with learning rates, in place of the network's parameters at the round's.
        """
        result = loop.train_network(
            network,
            self.site.training,
            self.settings,
            self.create_generator(request),
            steps=self.step_count,
            learning_rate=self.get_learning_rate(request),
            loss=loss,
            groups=groups,
            after_step=after_step,
        )
        self._train_loss = result.loss
        return result.window_count

    def validate(self, network: Network) -> ConfusionMatrix:
        """Returns the network's confusion matrix on the site's validation windows."""
        return evaluate_network(network, self.site.validation)

    @property
    def step_count(self) -> int:
        """The number of optimiser steps in the local epochs of one round."""
        return loop.count_steps(self.settings.local_epochs, self.examples, self.settings.batch_size)

    def get_learning_rate(self, request: Request) -> float:
        """Returns the scheduled learning rate of the request's round."""
        return loop.compute_learning_rate(self.settings, min((request.round - 1) / self.settings.rounds, 1))

    def get_spec(self, request: Request, key: str = SPEC) -> ModelSpec:
        """Returns the request's spec under `key`, or else the one that the settings describe."""
        if key in request.config:
            return decode_model(request.config, key, ModelSpec)
        return build_model_spec(self.settings, self.site.task)

    def create_generator(self, request: Request) -> torch.Generator:
        """Returns a generator seeded by the run's seed, the site, the round and the config's `attempt`."""
        keys = request.config.get("server-round", 0), request.config.get("attempt")
        return loop.torch_generator(self.settings.seed, self.site.name, *keys)

    def upload_initial_weights(self, request: Request) -> Upload:
        """Uploads the weights of `untrained`."""
        return Upload(add_prefix(WEIGHTS, self.untrained(request).to_arrays()))

    # Flower's NumPyClient interface.

    def get_parameters(self, config: Config) -> Parameters:
        """Returns the initial weights."""
        return list(self.upload_initial_weights(Request({}, config)).arrays.values())

    def fit(self, parameters: Parameters, config: Config) -> tuple[Parameters, int, Config]:
        """Calls `on_train`. With no parameters, it starts from the initial weights."""
        request = self._build_request(parameters, config)
        upload = self.on_train(request)
        arrays, metrics = upload.arrays, upload.to_metrics() | {"train_loss": self._train_loss}
        if KEY_CLIPPING_NORM in config:  # set by Flower's client-side privacy wrappers
            arrays, is_clipped = clip_update(arrays, request.arrays, float(config[KEY_CLIPPING_NORM]))
            metrics[KEY_NORM_BIT] = int(is_clipped)
        return list(arrays.values()), self.examples, metrics | {ARRAY_NAMES: "\n".join(arrays)}

    def evaluate(self, parameters: Parameters, config: Config) -> tuple[float, int, Config]:
        """Returns the mean cross-entropy on the validation windows, their count, and the scores."""
        windows = self.site.validation
        logits = compute_logits(self.network(self._build_request(parameters, config)), windows)
        predictions = logits.argmax(1).cpu().numpy()
        confusion = compute_confusion_matrix(windows.labels.cpu().numpy(), predictions, self.class_count)
        divisor = max(len(windows), 1)
        loss = float(functional.cross_entropy(logits, windows.labels, reduction="sum")) / divisor
        metrics = {"accuracy": int(confusion.trace()) / divisor, "confusion": encode_confusion(confusion)}
        return loss, len(windows), metrics

    def _build_request(self, parameters: Parameters, config: Config) -> Request:
        if parameters and ARRAY_NAMES in config:
            return Request(dict(zip(config[ARRAY_NAMES].splitlines(), parameters, strict=True)), config)
        if SPEC in config:  # sent by a fedslim method that broadcasts no arrays
            return Request({}, config)
        initial = self.upload_initial_weights(Request({}, config)).arrays
        return Request(dict(zip(initial, parameters, strict=True)) if parameters else initial, config)


def build_proximal_loss(network: Network, mu: float) -> loop.Loss:
    """Returns the cross-entropy plus mu/2 times the squared distance from the network's current weights."""
    anchors = [parameter.detach().clone() for parameter in network.parameters()]

    def compute_loss(network: Network, batch: loop.Batch) -> Tensor:
        pairs = zip(network.parameters(), anchors, strict=True)
        distances = [(parameter - anchor).square().sum() for parameter, anchor in pairs]
        return loop.compute_cross_entropy(network, batch) + mu / 2 * torch.stack(distances).sum()

    return compute_loss


def clip_update(trained: Arrays, initial: Arrays, max_norm: float) -> tuple[Arrays, bool]:
    """Limits the L2 norm of `trained - initial`. Returns the weights, and whether they were clipped."""
    update = {name: value - initial[name] for name, value in trained.items()}
    norm = float(np.sqrt(sum(np.square(step, dtype=np.float64).sum() for step in update.values())))
    if norm <= max_norm:
        return trained, False
    return {name: initial[name] + step * (max_norm / norm) for name, step in update.items()}, True
