"""The reference job in fluke."""

import torch
from fluke import DDict, FlukeENV
from fluke.algorithms.fedavg import FedAVG
from fluke.data import DataSplitter, DummyDataContainer, FastDataLoader
from fluke.evaluation import ClassificationEval

from . import job

CLASS_COUNT = 10

if __name__ == "__main__":
    FlukeENV().set_device("cpu")
    FlukeENV().set_evaluator(ClassificationEval(eval_every=1, n_classes=CLASS_COUNT))
    sites = [
        FastDataLoader(
            *job.load_windows(f"train{site}"), num_labels=CLASS_COUNT, batch_size=job.BATCH_SIZE, shuffle=True
        )
        for site in range(job.SITE_COUNT)
    ]
    validation = zip(*(job.load_windows(f"validation{site}") for site in range(job.SITE_COUNT)), strict=True)
    pooled = FastDataLoader(*map(torch.cat, validation), num_labels=CLASS_COUNT, batch_size=job.BATCH_SIZE)
    client = DDict(
        batch_size=job.BATCH_SIZE,
        local_epochs=job.EPOCH_COUNT,
        loss="CrossEntropyLoss",
        optimizer=DDict(name="Adam", lr=job.LEARNING_RATE),
        scheduler=DDict(gamma=1, step_size=1),
    )
    algorithm = FedAVG(
        job.SITE_COUNT,
        DataSplitter(DummyDataContainer(sites, [None] * job.SITE_COUNT, pooled, CLASS_COUNT)),
        DDict(client=client, server=DDict(weighted=True), model=job.Cnn()),
    )
    algorithm.run(job.ROUND_COUNT, 1.0)
    job.write_result(algorithm.server.model)
