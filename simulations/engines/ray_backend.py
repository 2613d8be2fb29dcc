"""Flower's simulation runtime on a Ray that is already running, with actors that are replaced on failure."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import ray
from flwr.app import Context, Message, RecordDict
from flwr.server.superlink.fleet.vce.backend import raybackend
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.telemetry import EventType

from simulations.engines.inprocess import RUN_ID, set_server_identity
from strategies.runtime.flower_internals import SUPERLINK_NODE_ID
from strategies.runtime.transport import get_remaining_ttl


class RestartingBackend(raybackend.RayBackend):
    """Replaces an actor that dies or exceeds its message's ttl. Flower's backend would reuse it."""

    @override
    def init_ray(self, backend_config: object) -> None:
        """Does nothing, since the caller has started Ray."""

    @override
    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        if (timeout := get_remaining_ttl(message)) <= 0:
            raise TimeoutError(f"No actor was free within the deadline of {message.metadata.ttl:g} s.")
        pool: Any = self.pool
        actor = pool.pool.pop()
        try:
            return ray.get(actor.run.remote(self.app_fn, message, "", context), timeout=timeout)[1:]
        except ray.exceptions.GetTimeoutError, ray.exceptions.RayActorError:
            ray.kill(actor)
            actor = pool.create_actor_fn()
            raise
        finally:
            pool.pool.append(actor)


def run_flower_simulation(app_directory: Path, node_count: int, gpu_share: float) -> None:
    """Runs a staged app as `flwr-simulation` does. Each actor gets one CPU and `gpu_share` of a GPU.

    The public `run_simulation` is deprecated and takes no run config, and its successor needs a SuperLink.
    """
    vars(raybackend)["RayBackend"] = RestartingBackend  # Flower has no option for another backend
    app = tomllib.loads((app_directory / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]
    run = Run.create_empty(RUN_ID)
    set_server_identity()
    _run_simulation(
        node_count,
        EventType.FLWR_SIMULATION_RUN_LEAVE,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": gpu_share}},
        client_app_attr=app["components"]["clientapp"],
        server_app_attr=app["components"]["serverapp"],
        server_app_context=Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), app["config"]),
        app_dir=str(app_directory),
        run=replace(run, override_config=app["config"], primary_task_id=1, federation_id=NOOP_FEDERATION_ID),
        is_app=True,
    )
