"""The reference job in pfl. It averages parameters only, so BatchNorm's statistics pass from site to site."""

import asyncio

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor

from . import job


class Cnn(job.Cnn):
    """The network with the two methods that pfl calls."""

    def loss(self, samples: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(self.train()(samples), labels)

    def metrics(self, samples: Tensor, labels: Tensor) -> dict[str, Weighted]:
        accuracy = job.compute_accuracy(self, samples, labels)
        return {"accuracy": Weighted(accuracy * len(labels), len(labels))}


def build_federated_dataset(split: str) -> FederatedDataset:
    """Returns the sites' windows of `split`, which are shuffled each time a site is sampled."""
    sites = [job.load_windows(f"{split}{site}") for site in range(job.SITE_COUNT)]

    def shuffle_site(site: int) -> Dataset:
        order = torch.randperm(len(sites[site][1]))
        return Dataset([part[order] for part in sites[site]], user_id=site)

    return FederatedDataset(shuffle_site, get_user_sampler("minimize_reuse", list(range(job.SITE_COUNT))))


if __name__ == "__main__":
    network, evaluation_params = Cnn(), NNEvalHyperParams(local_batch_size=job.BATCH_SIZE)
    validation = [job.load_windows(f"validation{site}") for site in range(job.SITE_COUNT)]
    pooled = Dataset([torch.cat(parts) for parts in zip(*validation, strict=True)])
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects one, and Python no longer makes it
    FederatedAveraging().run(
        # Its own evaluation would score all training windows twice a round; the callback does as we do.
        algorithm_params=NNAlgorithmParams(job.ROUND_COUNT, job.ROUND_COUNT + 1, job.SITE_COUNT, 0),
        backend=SimulatedBackend(
            build_federated_dataset("train"), None, postprocessors=[WeightByDatapoints()]
        ),
        model=PyTorchModel(network, torch.optim.Adam, torch.optim.SGD(network.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=job.EPOCH_COUNT,
            local_learning_rate=job.LEARNING_RATE,
            local_batch_size=job.BATCH_SIZE,
        ),
        model_eval_params=evaluation_params,
        callbacks=[CentralEvaluationCallback(pooled, evaluation_params, frequency=1)],
    )
    job.write_result(network)
