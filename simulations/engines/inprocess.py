"""The in-process engine: a Grid that calls a ClientApp directly, with one thread for each busy site."""

import copy
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, override

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run  # the type of the public `Grid.run`
from flwr.supercore.task_identity import TaskIdentity

from strategies.runtime.flower_internals import SUPERLINK_NODE_ID, ErrorCode
from tasks.process import process_settings, register_restore_callback
from tasks.threads import count_usable_cores

RUN_ID, FIRST_NODE_ID = 1, 100


def set_server_identity() -> None:
    """Lets this process create Messages until `process_settings` ends.

    `Message` reads its run, task and sender from TaskIdentity, which only Flower's own runtimes set.
    """
    for name, value in {"_run_id": RUN_ID, "_task_id": 1, "_node_id": SUPERLINK_NODE_ID}.items():
        register_restore_callback(name, partial(setattr, TaskIdentity, name, getattr(TaskIdentity, name)))
        setattr(TaskIdentity, name, value)


class InProcessGrid(Grid):
    """A Grid of `node_count` simulated nodes, which run `app` on `pool` with the run config `config`."""

    def __init__(
        self, app: ClientApp, config: Mapping[str, Any], node_count: int, pool: ThreadPoolExecutor
    ) -> None:
        self.app, self.pool = app, pool
        self.contexts: dict[int, Context] = {}
        for index in range(node_count):
            node_id, node_config = (
                FIRST_NODE_ID + index,
                {"partition-id": index, "num-partitions": node_count},
            )
            self.contexts[node_id] = Context(RUN_ID, node_id, {**node_config}, RecordDict(), dict(config))
        self.pending: dict[str, Future[Message]] = {}
        self.set_run(replace(Run.create_empty(RUN_ID), override_config=dict(config)))

    @override
    def get_node_ids(self) -> Iterable[int]:
        return list(self.contexts)

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        submitted = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in submitted.items():
            vars(message.metadata)["_message_id"] = message_id  # as in Flower's Grids: it has no setter
            self.pending[message_id] = self.pool.submit(self._deliver, message)
        return list(submitted)

    def _deliver(self, message: Message) -> Message:
        try:  # a copy, so that a site can't change the server's objects
            return self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    @override
    def pull_messages(  # type: ignore[override]  # without Flower's deprecated `message_ids`
        self, reply_to_message_ids: Iterable[str] | None = None, timeout: float | None = 0.5
    ) -> Iterable[Message]:
        message_ids = self.pending if reply_to_message_ids is None else reply_to_message_ids
        futures = {message_id: self.pending[message_id] for message_id in message_ids}
        done, _ = wait(futures.values(), timeout)
        return [self.pending.pop(key).result() for key, future in futures.items() if future in done]

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages), timeout)

    @override
    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    @override
    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


@contextmanager
def open_in_process_grid(
    app: ClientApp, config: Mapping[str, Any], node_count: int, thread_count: int | None = None
) -> Iterator[Grid]:
    """Yields an InProcessGrid. By default it has about one thread for each core."""
    core_count = count_usable_cores()
    # With slightly more sites than cores, the last sites would leave the other cores idle.
    default_thread_count = max(node_count, 1) if node_count < 2 * core_count else core_count
    pool = ThreadPoolExecutor(thread_count or default_thread_count, thread_name_prefix="site")
    with process_settings():
        set_server_identity()
        try:
            yield InProcessGrid(app, config, node_count, pool)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # a site may hang
