"""FedProx: Li et al. 2020, Federated Optimization in Heterogeneous Networks."""

from strategies.baselines.fedavg import FedAvg
from strategies.baselines.settings import FedProxSettings
from strategies.runtime.payloads import Config


class FedProx(FedAvg):
    """Has the sites add mu/2 times the squared distance from the round's weights to their loss."""

    Settings = FedProxSettings
    settings: FedProxSettings

    def config(self, server_round: int) -> Config:
        return super().config(server_round) | {"proximal-mu": self.settings.proximal_mu}  # Flower's key
