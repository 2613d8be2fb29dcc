"""A lab's ServerApp and ClientApp in one process, on a Grid whose nodes have names and may be offline."""

import copy
import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from lab_helpers import SMALL, write_recordings

from fedslim_app import client_app, server_app
from fedslim_app.run.launch import resolve_run_settings
from simulations.engines.inprocess import RUN_ID, InProcessGrid, set_server_identity
from strategies.runtime import site_registry, transport

SITES = ("north", "south", "west")


class LabGrid(InProcessGrid):
    def __init__(self, directory, pool):
        super().__init__(client_app.SiteApp(), {}, len(SITES), pool)
        self.directory, self.names = directory, dict(zip(self.contexts, SITES, strict=True))
        self.configs = {site: self.contexts[node].node_config for node, site in self.names.items()}
        for seed, (site, config) in enumerate(self.configs.items()):
            config.clear()
            data, state = write_recordings(directory / "data" / site, seed), directory / "state" / site
            config.update(site=site, server="localhost", data=str(data), state=str(state))
        (directory / "recordings").mkdir()
        self.activated = dict.fromkeys(SITES, 0.0)  # a site is offline until this time
        self.restarts_at = None  # the number of the message that makes its node restart
        self.pushed = 0
        self.log = []  # each site, what it was sent, and its reply

    def get_nodes(self):
        return [
            NodeInfo(
                node_id=node, name=site, last_activated_at=datetime.fromtimestamp(since, UTC).isoformat()
            )
            for node, site in self.names.items()
            if (since := self.activated[site]) <= time.time()
        ]

    def get_node_ids(self):
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages):
        identifiers = super().push_messages(messages)
        for identifier, message in zip(identifiers, messages, strict=True):
            self.pushed += 1
            if self.pushed == self.restarts_at:
                self.pending[identifier] = Future()
                self.activated[self.names[message.metadata.dst_node_id]] = time.time()
        return identifiers

    def _deliver(self, message):
        reply = super()._deliver(message)
        self.log.append((self.names[message.metadata.dst_node_id], message, copy.deepcopy(reply)))
        return reply

    def train_first_stage(self, out="run", **extra_settings):
        self.log.clear()
        return self.train(out, strategy="relation-kd", **extra_settings)

    def train(self, out="run", **extra_settings):
        out = self.directory / out
        overrides = {
            "strategy": "fedavg",
            "rounds": 2,
            "deadline": 20,
            "retries": 1,
            "lab-sites": ",".join(SITES),
        }
        overrides |= {key.replace("_", "-"): value for key, value in extra_settings.items()}
        overrides = {**SMALL, "data": str(self.directory / "recordings"), "out": str(out), **overrides}
        if overrides["strategy"] == "relation-kd":  # its first stage alone
            del overrides["rounds"], overrides["local-epochs"]
        config = resolve_run_settings(overrides).run_config()
        for context in self.contexts.values():
            context.run_config.update(config)
        set_server_identity()
        server_app.app(self, Context(RUN_ID, 1, {}, RecordDict(), config))
        return json.loads((out / "result.json").read_text()) | {"folder": out}


@contextmanager
def open_lab_grid(directory, monkeypatch):
    monkeypatch.setattr(site_registry, "JOIN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(transport, "NODE_CHECK_SECONDS", 0.2)
    with ThreadPoolExecutor(2) as pool:
        yield LabGrid(directory, pool)
