"""Federated methods. Each is a Flower `Strategy` with a `NumPyClient` and its settings beside it.

The classes load when they are first used, because they need Flower and torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strategies.baselines.calibration_only import CalibrationOnly as CalibrationOnly
    from strategies.baselines.centralized import Centralized as Centralized
    from strategies.baselines.envelope_rule import EnvelopeRule as EnvelopeRule
    from strategies.baselines.fed_pruning import FedPruning as FedPruning
    from strategies.baselines.fed_slimming import FedSlimming as FedSlimming
    from strategies.baselines.fedavg import FedAvg as FedAvg
    from strategies.baselines.fedavg_moments import FedAvgMoments as FedAvgMoments
    from strategies.baselines.fedbn import FedBN as FedBN
    from strategies.baselines.feddf import FedDF as FedDF
    from strategies.baselines.fedkd import FedKD as FedKD
    from strategies.baselines.fedproto import FedProto as FedProto
    from strategies.baselines.fedprox import FedProx as FedProx
    from strategies.baselines.local import Local as Local
    from strategies.baselines.local_pruning import LocalPruning as LocalPruning
    from strategies.client import SiteClient as SiteClient
    from strategies.flower_adapter import start_arguments as start_arguments
    from strategies.gossip.strategy import GossipStrategy as GossipStrategy
    from strategies.method import Method as Method
    from strategies.relation_kd.distillation.strategy import PaperRelationKD as PaperRelationKD
    from strategies.relation_kd.strategy import RelationKD as RelationKD
    from strategies.settings import MethodSettings as MethodSettings

_OTHER_EXPORTS = {
    "Method": "strategies.method",
    "MethodSettings": "strategies.settings",
    "SiteClient": "strategies.client",
    "start_arguments": "strategies.flower_adapter",
}


def __getattr__(name: str) -> object:
    if name[:1].isupper() or name in _OTHER_EXPORTS:
        from strategies.registry import METHODS

        paths = (entry.path.split(":") for entry in METHODS.values())
        modules = {class_name: module for module, class_name in paths} | _OTHER_EXPORTS
        if name in modules:
            return getattr(import_module(modules[name]), name)
    raise AttributeError(f"module 'strategies' has no attribute '{name}'")
