"""The exchange in which sites upload the moments of a network's features, and the server solves its head."""

from strategies.client import SiteClient
from strategies.method import Method
from strategies.relation_kd.distillation import moments
from strategies.relation_kd.distillation.shareable import select_shareable_windows
from strategies.relation_kd.withholding import require_known_classes
from strategies.runtime.arrays import WEIGHTS, add_prefix
from strategies.runtime.payloads import SPEC, Reply, Request, Upload
from tasks.models.discriminant import HeadSettings, fit_discriminant
from tasks.models.network import Network

MOMENTS_ACTION = "query.moments"


def upload_moments(client: SiteClient, request: Request) -> Upload:
    """Handles MOMENTS_ACTION: uploads the moments of the request's network on the shareable windows."""
    generator = client.create_generator(request) if request.config["noised-copies"] else None
    network, windows = client.network(request), select_shareable_windows(client.site)
    return Upload(moments.encode_moments(moments.compute_feature_moments(network, windows, generator)))


def fit_head(
    method: Method, network: Network, settings: HeadSettings, *, use_calibration: bool = True
) -> Network:
    """Makes one exchange, and returns the network with a linear discriminant of its features as its head."""

    def check(reply: Reply) -> None:
        moments.decode_moments(reply.arrays, network, reply.examples)

    config = {SPEC: network.spec, "noised-copies": settings.noised_copies}
    replies = method.federation.ask(MOMENTS_ACTION, add_prefix(WEIGHTS, network.to_arrays()), config, check)
    sites = [moments.decode_moments(reply.arrays, network, reply.examples) for reply in replies]
    if use_calibration and len(windows := method.server.training.labelled):
        sites.append(moments.compute_feature_moments(network, windows, None))
    by_sensor = [[site[sensor] for site in sites if sensor in site] for sensor in range(len(network.widths))]
    invariant_count = getattr(network.branches[0], "speed_invariant_count", 0)
    heads = [
        fit_discriminant(entries, settings, invariant_count) if entries else None for entries in by_sensor
    ]
    require_known_classes(method.federation, sites)
    return moments.replace_head(network, heads)
