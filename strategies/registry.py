"""Every built-in method by name. A method's class is imported only when it is about to run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from strategies.baselines import settings as baselines
from strategies.gossip.settings import GossipSettings
from strategies.relation_kd.settings import PaperSettings, RelationKDSettings
from strategies.settings import CompressionSettings, MethodSettings
from tasks.errors import build_unknown_name_error
from tasks.plugins import is_class_path, load_class

if TYPE_CHECKING:
    from strategies.base import BaseMethod

DEFAULT_STRATEGY = "relation-kd"


@dataclass(frozen=True)
class MethodEntry:
    """A built-in method, described without importing its class."""

    relative_path: str  # module:Class, within this package
    settings: type[MethodSettings]
    summary: str

    @property
    def path(self) -> str:
        """The class as `module:Class`."""
        return f"strategies.{self.relative_path}"


METHODS = {
    "relation-kd": MethodEntry(
        "relation_kd.strategy:RelationKD",
        RelationKDSettings,
        "One exchange of class statistics, then optionally a teacher and a student",
    ),
    "relation-kd-paper": MethodEntry(
        "relation_kd.distillation.strategy:PaperRelationKD", PaperSettings, "RelationKD as published"
    ),
    "gossip": MethodEntry(
        "gossip.strategy:GossipStrategy", GossipSettings, "DFed-LT: a temporary centre averages its peers"
    ),
    "fedavg": MethodEntry(
        "baselines.fedavg:FedAvg", baselines.FedAvgSettings, "Weights averaged by window count"
    ),
    "fedavg-moments": MethodEntry(
        "baselines.fedavg_moments:FedAvgMoments",
        baselines.FedAvgMomentsSettings,
        "Ablation: FedAvg with the solved head",
    ),
    "fedprox": MethodEntry(
        "baselines.fedprox:FedProx",
        baselines.FedProxSettings,
        "FedAvg with a pull towards the round's weights",
    ),
    "fedbn": MethodEntry(
        "baselines.fedbn:FedBN", baselines.FedAvgSettings, "FedAvg with BatchNorm kept at the sites"
    ),
    "fedproto": MethodEntry(
        "baselines.fedproto:FedProto", MethodSettings, "Sites train on each other's class prototypes"
    ),
    "feddf": MethodEntry(
        "baselines.feddf:FedDF", baselines.FedAvgSettings, "The average is distilled from the sites' ensemble"
    ),
    "fedkd": MethodEntry(
        "baselines.fedkd:FedKD", baselines.FedAvgSettings, "A private mentor and a shared, compressed mentee"
    ),
    "fed-pruning": MethodEntry(
        "baselines.fed_pruning:FedPruning",
        baselines.FedPruningSettings,
        "PruneFL: masked FedAvg with regrowth",
    ),
    "fed-slimming": MethodEntry(
        "baselines.fed_slimming:FedSlimming",
        baselines.FedSlimmingSettings,
        "FedAvg, slimmed by BatchNorm scales",
    ),
    "local-pruning": MethodEntry(
        "baselines.local_pruning:LocalPruning", CompressionSettings, "Each site alone, pruned by magnitude"
    ),
    "local": MethodEntry("baselines.local:Local", MethodSettings, "Control: each site alone"),
    "calibration-only": MethodEntry(
        "baselines.calibration_only:CalibrationOnly",
        baselines.CalibrationOnlySettings,
        "Control: the server's own windows",
    ),
    "envelope-rule": MethodEntry(
        "baselines.envelope_rule:EnvelopeRule",
        baselines.EnvelopeRuleSettings,
        "Control: the textbook rules, with no training",
    ),
    "centralized": MethodEntry(
        "baselines.centralized:Centralized", MethodSettings, "Control: all windows pooled (simulation only)"
    ),
    "fedadam": MethodEntry("flower_adapter:FedAdam", baselines.FlowerSettings, "Flower's FedAdam"),
    "fedyogi": MethodEntry("flower_adapter:FedYogi", baselines.FlowerSettings, "Flower's FedYogi"),
    "fedmedian": MethodEntry("flower_adapter:FedMedian", baselines.FlowerSettings, "Flower's FedMedian"),
    "krum": MethodEntry("flower_adapter:Krum", baselines.FlowerSettings, "Flower's Krum"),
    "dp-fedavg": MethodEntry(
        "flower_adapter:PrivateFedAvg",
        baselines.FlowerSettings,
        "Flower's server-side differential privacy around FedAvg",
    ),
}
ABLATIONS = ("fedavg-moments",)
CONTROLS = ("calibration-only", "local", "centralized")
RULE_BASED_CONTROL = "envelope-rule"  # a further control, across machines


def get_method_name(path: str) -> str:
    """Returns the built-in name of the class at `module:Class`, or else the path itself."""
    return next((name for name, entry in METHODS.items() if entry.path == path), path)


def _get_entry(name: str) -> MethodEntry:
    if name not in METHODS:
        raise build_unknown_name_error("strategy", name, METHODS)
    return METHODS[name]


def load_method_class(name: str) -> type[BaseMethod]:
    """Loads a method by its name or as `module:Class`. Any other Flower strategy gets the adapter."""
    from flwr.serverapp.strategy import Strategy

    from strategies.base import BaseMethod

    path = name if is_class_path(name) else _get_entry(name).path
    strategy_class = load_class(path, Strategy)  # type: ignore[type-abstract]
    if issubclass(strategy_class, BaseMethod):
        return strategy_class
    from strategies.flower_adapter import FlowerAdapter

    return FlowerAdapter


def get_settings_class(name: str) -> type[MethodSettings]:
    """Returns a method's `Settings`. For a built-in name, it imports neither Flower nor torch."""
    return load_method_class(name).Settings if is_class_path(name) else _get_entry(name).settings


def build_method(name: str, settings: MethodSettings) -> BaseMethod:
    """Builds the method that has this name or `module:Class`."""
    method = load_method_class(name)(**settings.to_run_config())  # type: ignore[call-arg, arg-type]
    method.name = get_method_name(name)
    return method
