"""Matches a simulation's sites to its SuperNodes."""

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from strategies.runtime.payloads import NODE_COUNT, Reply
from strategies.runtime.transport import Traffic, describe_site_failure, exchange_messages, wait_until
from strategies.settings import MethodSettings
from tasks.errors import FedslimError
from tasks.settings import MAX_CLIENTS, MIN_CLIENTS
from tasks.sources.selection import is_site_generator, open_source

CONNECT_TIMEOUT_SECONDS = 90


def query_node_count(grid: Grid, timeout: float) -> int:
    """Returns `num-partitions` of one node's config.

    Flower registers the nodes while the ServerApp starts, so `get_node_ids` may list only some of them.
    """
    connect_timeout = min(timeout, CONNECT_TIMEOUT_SECONDS)
    if not wait_until(lambda: bool(list(grid.get_node_ids())), connect_timeout):
        raise FedslimError(f"No SuperNode connected within {connect_timeout:g} s.")
    node_id = next(iter(grid.get_node_ids()))
    reply = exchange_messages(grid, [Message(RecordDict(), node_id, NODE_COUNT)], timeout, Traffic()).get(
        node_id
    )
    if reply is None:
        raise FedslimError(f"SuperNode {node_id} did not answer within {timeout:g} s (`deadline`).")
    if reply.has_error():
        raise FedslimError(f"{describe_site_failure('A node', reply.error)}.")
    return int(Reply(reply).metrics["num-partitions"])


def fit_sites_to_nodes[Settings: MethodSettings](settings: Settings, node_count: int) -> Settings:
    """Returns settings with `node_count` sites. Raises FedslimError if the settings fix another count.

    `clients` is filled in for a simulated scenario, and where `partition` is set. Real recordings are never
    repartitioned implicitly, because that would change the experiment.
    """
    if settings.clients:
        require_node_count("`clients`", settings.clients, node_count)
        return settings
    source = open_source(settings)
    site_count = len(source.list_sites())
    if site_count == node_count:
        return settings
    mismatch = _describe_mismatch(source.name, site_count, node_count)
    if not MIN_CLIENTS <= node_count <= MAX_CLIENTS:
        raise FedslimError(f"{mismatch} Another count must be from {MIN_CLIENTS} to {MAX_CLIENTS}.")
    if not (settings.partition or is_site_generator(source)):
        raise FedslimError(f"{mismatch} Or set `partition` to pool the recordings and divide them again.")
    return settings.replace(clients=node_count)


def require_node_count(origin: str, site_count: int, node_count: int) -> None:
    """Raises FedslimError unless the counts are equal. `origin` names what determines `site_count`."""
    if site_count != node_count:
        raise FedslimError(_describe_mismatch(origin, site_count, node_count))


def _describe_mismatch(origin: str, site_count: int, node_count: int) -> str:
    return (
        f"{origin} gives {site_count} sites, but num-supernodes is {node_count}. Pass "
        f"--federation-config 'num-supernodes={site_count} client-resources-num-cpus=1' to `flwr run`."
    )
