"""An ablation of ours: FedAvg with the closed-form head, to show what the head gives by itself."""

from strategies.base_client import Action
from strategies.baselines.fedavg import FedAvg
from strategies.baselines.settings import FedAvgMomentsSettings
from strategies.client import SiteClient
from strategies.relation_kd.distillation.head import MOMENTS_ACTION, fit_head, upload_moments
from strategies.relation_kd.distillation.moments import MOMENTS
from strategies.relation_kd.withholding import warn_withheld_classes
from strategies.runtime.arrays import WEIGHTS
from strategies.runtime.result import TrainedModel


class MomentsClient(SiteClient):
    """Also uploads the class moments of the final network's features."""

    def actions(self) -> dict[str, Action]:
        return super().actions() | {MOMENTS_ACTION: lambda request: upload_moments(self, request)}


class FedAvgMoments(FedAvg):
    """FedAvg whose head is replaced after the last round by one solved from class moments."""

    Settings = FedAvgMomentsSettings
    settings: FedAvgMomentsSettings
    client = MomentsClient
    uploads = (WEIGHTS, MOMENTS)

    def finish(self) -> TrainedModel:
        warn_withheld_classes(self.federation)
        network = self.network(self.arrays)
        network = fit_head(self, network, self.settings, use_calibration=self.settings.use_calibration)
        return TrainedModel(network, self.evaluate_at_sites(network))
