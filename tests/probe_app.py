"""A Flower app whose first node fails as each step requests. Its server records each step's outcome."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from strategies.runtime.transport import Traffic, exchange_messages, wait_until

SHORT_TIMEOUT, LONG_TIMEOUT = 4, 40  # both are below Flower's heartbeat timeout of 60 s
client, server = ClientApp(), ServerApp()


def kill_process(delay=0):
    time.sleep(delay)
    os.kill(os.getpid(), signal.SIGKILL)


@client.query()
def handle_step(message, context):
    step = message.content["config"]["step"]
    if step == "hang":
        Path(context.run_config["directory"], "hung").write_text(str(os.getpid()))
        while True:
            ctypes.PyDLL(None).sleep(1000)  # in C, and holding the GIL
    if step == "crash":
        kill_process()
    if step == "break-upload":  # the reply is announced, but its content never follows
        from flwr.supernode.runtime import run_clientapp

        run_clientapp.push_objects = lambda *_, **__: kill_process(delay=SHORT_TIMEOUT)
    return Message(RecordDict({"metrics": MetricRecord({"draw": np.random.random()})}), reply_to=message)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send_steps(grid, steps, timeout):
    messages = [
        Message(RecordDict({"config": ConfigRecord({"step": step})}), node_id, "query")
        for node_id, step in steps.items()
    ]
    start_time = time.monotonic()
    replies = exchange_messages(grid, messages, timeout, Traffic())
    return {
        "answered": [node_id in replies and replies[node_id].has_content() for node_id in steps],
        "seconds": time.monotonic() - start_time,
        "draws": [reply.content["metrics"]["draw"] for reply in replies.values() if reply.has_content()],
        "errors": [reply.error.reason for reply in replies.values() if reply.has_error()],
    }


@server.main()
def run_steps(grid, context):
    directory, node_count = Path(context.run_config["directory"]), context.run_config["node-count"]
    outcomes = []
    for step in context.run_config["steps"].split(","):
        if step == "pause":
            (directory / "paused").touch()
            wait_until((directory / "resume").exists, 120)
            continue
        if step == "rejoin":
            wait_until(lambda: len(list(grid.get_node_ids())) < node_count, LONG_TIMEOUT)
            continue
        wait_until(lambda: len(list(grid.get_node_ids())) == node_count, LONG_TIMEOUT)
        first, *others = sorted(grid.get_node_ids())
        timeout = SHORT_TIMEOUT if step in ("hang", "break-upload") else LONG_TIMEOUT
        outcomes.append(send_steps(grid, {first: step} | dict.fromkeys(others, "answer"), timeout))
        if step == "hang":
            pid = int((directory / "hung").read_text())
            outcomes[-1]["ended"] = wait_until(lambda pid=pid: not is_running(pid), 5)
    (directory / "outcomes.part").write_text(json.dumps(outcomes))
    (directory / "outcomes.part").rename(directory / "outcomes.json")
