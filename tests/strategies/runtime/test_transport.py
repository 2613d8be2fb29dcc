"""Exchanges with a stub of a deployed Grid."""

import threading
import time
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo

from simulations.engines.inprocess import set_server_identity
from strategies.runtime import transport
from strategies.runtime.flower_internals import NODE_UNAVAILABLE, ErrorCode
from tasks.process import process_settings


@pytest.fixture
def exchange(monkeypatch):
    """Sends a message to nodes 7 and 8. `create_replies(message)` returns what one pull gives."""
    monkeypatch.setattr(transport, "is_deployed", lambda _: True)
    monkeypatch.setattr(transport, "NODE_CHECK_SECONDS", 0.1)
    sent = {}

    def push_messages(messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = message_id = f"to-{message.metadata.dst_node_id}"
            sent[message_id] = message
        return list(sent)

    def exchange(create_replies, online_node_ids, timeout):
        grid = SimpleNamespace(
            push_messages=push_messages,
            pull_messages=lambda message_ids: create_replies(sent[message_ids[0]]),
            get_nodes=lambda: [NodeInfo(node_id=node_id) for node_id in online_node_ids],
        )
        messages = [Message(RecordDict(), node_id, "query") for node_id in (7, 8)]
        return transport.exchange_messages(grid, messages, timeout, transport.Traffic())

    with process_settings():
        set_server_identity()
        yield exchange


def test_exchange_messages_abandons_blocked_pull_of_offline_node(exchange):
    release = threading.Event()

    def create_replies(message):
        if message.metadata.dst_node_id == 7:
            release.wait(30)
        return [Message(RecordDict(), reply_to=message)]

    start_time = time.monotonic()
    replies = exchange(create_replies, online_node_ids=[8], timeout=20)
    release.set()
    assert replies[7].error.code == NODE_UNAVAILABLE and replies[8].has_content()
    assert time.monotonic() - start_time < 10


def test_exchange_messages_ignores_duplicate_replies_and_other_senders(exchange):
    def create_replies(message):
        replies = [Message(RecordDict(), reply_to=message) for _ in range(2)]
        for reply in replies:
            vars(reply.metadata)["_src_node_id"] = 8
        return replies

    replies = exchange(create_replies, online_node_ids=[7, 8], timeout=1)
    assert {node_id: reply.metadata.reply_to_message_id for node_id, reply in replies.items()} == {8: "to-8"}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "Traceback:\n  line 3\nKeyError: 'x'\n'>"),
            "KeyError: 'x'",
        ),
        (Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "<class 'a.AError'>:<'no 'b'.'>"), "AError: no 'b'"),
    ],
)
def test_describe_site_failure_names_site_and_cause_in_one_line(error, expected):
    [line] = transport.describe_site_failure("north", error).splitlines()
    assert line.startswith("north") and line.endswith(f": {expected}")
