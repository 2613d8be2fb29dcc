"""The process of one Flower task: a run's ServerApp, or a ClientApp for one message.

A ClientApp's process reports its progress to the SuperExec. Each report is a line that lists the imported
PRELOADED_MODULES, followed by the serialised message that it is working on, or by nothing once it replies.
"""

import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from importlib.metadata import distribution, version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Error, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2
from flwr.supercore.constant import TASK_TYPE_TO_COMMAND
from flwr.supercore.error import FlowerError
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, pull_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.superexec.executor import ExecutionSpec
from flwr.supernode.runtime import run_clientapp

from strategies.runtime.transport import get_remaining_ttl
from tasks.plugins import PACKAGES

# The SuperExec imports those that one ClientApp has used, for the next ones. A first stage uses no torch.
PRELOADED_MODULES = (
    "torch", "scipy.fft", "scipy.io", "scipy.signal", "soundfile", "soxr", "pyarrow.csv", "h5py",
)  # fmt: skip


def load_entry_point(spec: ExecutionSpec) -> Callable[[], None]:
    """Imports and returns the function of `flwr-serverapp` or `flwr-clientapp`."""
    return distribution("flwr").entry_points[TASK_TYPE_TO_COMMAND[spec.task_type]].load()


def parse_report(report: bytes) -> tuple[list[str], Message | None]:
    """Returns a report's module names, and its message without the content."""
    names, _, encoded = report.partition(b"\n")
    message = message_from_proto(message_pb2.Message.FromString(encoded)) if encoded else None
    return names.decode().split(), message


def _patch_runtime(connection: Connection) -> None:
    pull_task_input, push_message = run_clientapp.pull_task_input, run_clientapp.push_message

    def send_report(encoded: bytes) -> None:
        names = " ".join(name for name in PRELOADED_MODULES if name in sys.modules)
        connection.send_bytes(names.encode() + b"\n" + encoded)

    def pull_and_report(client: RuntimeHttpClient) -> tuple[Any, ...]:
        message, context, run, fab = pull_task_input(client)
        # Flower lets a node of another minor version join, and then its replies can vanish without an error.
        if run.fab_version.split(".")[:2] != (flower_version := version("flwr")).split(".")[:2]:
            reason = f"it has Flower {flower_version}, unlike the server. Install the same fedslim on both."
            ttl = get_remaining_ttl(message) / 2  # Flower 1.42 drops a reply that outlives its message
            push_message(
                client, Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message, ttl=ttl), context
            )
            raise RuntimeError(f"This site refused a run, since {reason}")
        send_report(message_to_proto(remove_content_from_message(message)).SerializeToString())
        return message, context, run, fab

    def report_and_push(client: RuntimeHttpClient, reply: Message, context: Context) -> None:
        send_report(b"")
        push_message(client, reply, context)

    # A patch, because Flower tells a SuperExec neither a task's message, nor so its ttl.
    vars(run_clientapp).update(pull_task_input=pull_and_report, push_message=report_and_push)
    # A patch, because Flower announces a message before its arrays arrive, and retries only after 1 s.
    for function in (pull_objects, pull_and_inflate_object_from_tree):
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "initial_backoff": 0.05}


def run_task(spec: ExecutionSpec, connection: Connection) -> None:
    """Runs the task in this new process, and sends its reports to `connection`."""
    os.setpgid(0, 0)
    faulthandler.register(signal.SIGUSR1, chain=True)  # prints the stack, and terminates
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]  # a run includes the server's copy of fedslim
    # Without new seeds every fork would draw the same numbers, privacy noise included.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    _patch_runtime(connection)
    # Other accounts see the command line with which the process started, and so not this token.
    sys.argv = [
        TASK_TYPE_TO_COMMAND[spec.task_type], "--token", spec.token,
        "--runtime-api-address", spec.runtime_api_address,
        "--root-certificates", str(spec.root_certificates_path),
    ]  # fmt: skip
    load_entry_point(spec)()


def send_error_reply(spec: ExecutionSpec, message: Message, reason: str) -> None:
    """Replies to `message` for a ClientApp that has ended. Flower would let the server wait for the ttl."""
    reply = Message(Error(ErrorCode.UNKNOWN, reason), reply_to=message)
    context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
    ca_certificate = Path(str(spec.root_certificates_path)).read_bytes()
    interceptors = [RuntimeTokenHttpInterceptor(spec.token)]
    with (
        RuntimeHttpClient.from_server_address(
            spec.runtime_api_address, False, ca_certificate, interceptors
        ) as client,
        contextlib.suppress(FlowerError),  # the token expires after a minute without a heartbeat
    ):
        run_clientapp.push_message(client, reply, context)
        run_clientapp.push_task_output(client, None, SubStatus.FAILED, reason)
