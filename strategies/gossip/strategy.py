"""Gossip at the server (DFed-LT, Eq. 1).

Flower's nodes can't talk to each other, so the server relays. It never computes the mean, and it sees no
site's weights, because they are encrypted to the centre.
"""

from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord, Message

from strategies.gossip.client import (
    AGGREGATE,
    ENVELOPE,
    KEY,
    REJECTED,
    RESEND,
    SEND_KEY,
    SENSORS,
    GossipClient,
)
from strategies.gossip.settings import GossipSettings
from strategies.method import Method
from strategies.runtime.arrays import (
    WEIGHTS,
    Arrays,
    InvalidReplyError,
    add_prefix,
    require_shapes,
    shapes_of,
)
from strategies.runtime.payloads import EVALUATE, TRAIN, Config, Reply
from tasks.errors import FedslimError
from tasks.randomness import create_rng

MIN_PARTICIPANTS = 3  # of two, each could derive the other's weights from the mean
KEY_BYTES = 32


def draw_participants(sites: Sequence[str], fraction: float, seed: int, server_round: int) -> list[str]:
    """Draws the centre, then its peers in the order in which they would replace it."""
    count = min(max(round(fraction * len(sites)), MIN_PARTICIPANTS), len(sites))
    order = create_rng(seed, "gossip", server_round).permutation(len(sites)).tolist()
    return [sites[index] for index in order[:count]]


class GossipStrategy(Method):
    """Each round, a centre that is drawn at random averages its own and its peers' weights."""

    Settings = GossipSettings
    settings: GossipSettings
    client = GossipClient
    uploads = (ENVELOPE, KEY, WEIGHTS)  # the weights are the centre's mean

    def prepare(self) -> None:
        self.public_keys: dict[str, bytes] = {}

    def build_train_messages(self, server_round: int, arrays: ArrayRecord, config: Config) -> list[Message]:
        federation, settings = self.federation, self.settings
        self.participants = draw_participants(
            federation.sites, settings.participation, settings.seed, server_round
        )
        while (key := self._fetch_public_key(self.participants[0])) is None:
            self.participants.pop(0)
            if not self.participants:
                raise FedslimError(f"No site could be the centre of round {server_round}.")
        idle_sites = [site for site in federation.sites if site not in self.participants]
        training = federation.build_messages(TRAIN, arrays, config | {KEY: key}, self.participants)
        return training + federation.build_messages(EVALUATE, arrays, config, idle_sites)

    def check(self, reply: Reply) -> None:
        expected = [ENVELOPE] if reply.site in self.participants else []
        if list(reply.arrays) != expected:
            raise InvalidReplyError(f"sent the arrays {list(reply.arrays)}; expected {expected}")

    def aggregate(self, server_round: int, replies: Sequence[Reply]) -> Arrays:
        """Relays the envelopes to the centre. If it fails, the peers encrypt them again for the next one."""
        peers = {reply.site: reply for reply in replies if reply.arrays}
        for centre in [site for site in self.participants if site in peers]:
            if centre != self.participants[0]:
                if centre not in peers or (key := self._fetch_public_key(centre)) is None:
                    continue
                config = {"server-round": server_round, KEY: key}
                resent = self.federation.ask(RESEND, {}, config, self.check, list(peers), optional=True)
                peers = {reply.site: reply for reply in resent}
            if mean := self._relay_envelopes(centre, peers, server_round):
                return mean
            self.public_keys.pop(centre, None)  # it may reconnect with a new key
            self.federation.warn(f"The centre of round {server_round}, {centre}, failed. Another is drawn.")
        raise FedslimError(f"No centre could average round {server_round}: that takes two valid updates.")

    def _fetch_public_key(self, centre: str) -> bytes | None:
        """Returns None if the centre does not reply. One exchange fetches all keys that are not cached."""

        def check(reply: Reply) -> None:
            require_shapes(reply.arrays, {KEY: (KEY_BYTES,)})

        if centre not in self.public_keys:
            sites = [site for site in self.federation.sites if site not in self.public_keys]
            for reply in self.federation.ask(SEND_KEY, {}, {}, check, sites, optional=True):
                self.public_keys[reply.site] = reply.arrays[KEY].tobytes()
        return self.public_keys.get(centre)

    def _relay_envelopes(self, centre: str, peers: dict[str, Reply], server_round: int) -> Arrays:
        """Returns the centre's mean of the peers' weights, or no arrays if it failed."""
        shapes, federation, config = shapes_of(self.arrays), self.federation, self.config(server_round)
        arrays = add_prefix(ENVELOPE, {peer: reply.arrays[ENVELOPE] for peer, reply in peers.items()})
        arrays |= add_prefix(SENSORS, {peer: np.array(reply.sensors) for peer, reply in peers.items()})

        def check(reply: Reply) -> None:
            require_shapes(reply.arrays, shapes if reply.arrays else {})

        for reply in federation.ask(AGGREGATE, arrays, config, check, [centre], optional=True):
            rejected = [peer for peer in peers if f"{REJECTED}/{peer}" in reply.metrics]
            for peer in rejected:
                federation.warn(f"{peer} {reply.metrics[f'{REJECTED}/{peer}']}. Its update is left out.")
            if lost_classes := ", ".join(federation.find_exclusive_classes(rejected)):
                raise FedslimError(
                    f"{', '.join(rejected)} sent no valid update, and no other site has {lost_classes}."
                )
            if reply.arrays:
                accepted = [peer for peer in peers if peer not in rejected]
                self.history_columns = {"centre": centre, "participants": " ".join(accepted)}
                return {name: reply.arrays[name] for name in shapes}
        return {}
