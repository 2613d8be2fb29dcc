"""Sends messages through a Grid, and collects the replies until a timeout."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from strategies.runtime.flower_internals import NODE_UNAVAILABLE, is_deployed
from strategies.runtime.payloads import SITE_FAILED, count_content_bytes, is_packed, repack_content

NODE_CHECK_SECONDS = 2
MAX_PULLS_PER_SECOND = 30  # more would slow the SuperLink's service of the nodes
FLOWER_ERROR_PATTERN = re.compile(r"<class '[\w.]*?(\w+)'>:<'(.*)'>")  # how Flower formats an exception


@dataclass
class Traffic:
    """A run's totals. `uploaded`, `downloaded` and `largest_upload` are in bytes, as seen from the sites."""

    exchanges: int = 0
    uploaded: int = 0
    downloaded: int = 0
    largest_upload: int = 0
    trained_windows: int = 0


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Polls `condition`. Returns whether it became true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_met


def get_remaining_ttl(message: Message) -> float:
    """Returns the seconds until `message` expires: at most its ttl, even if this clock lags the sender's."""
    metadata = message.metadata
    return min(metadata.ttl, metadata.created_at + metadata.ttl - time.time())


def describe_site_failure(site: str, error: Error) -> str:
    """Returns the cause of an error reply in one line. Of a traceback, that is the last line with text."""
    lines = (error.reason or f"error {error.code}").strip().splitlines()
    if error.code == SITE_FAILED:
        return " ".join(lines).rstrip(".")
    if error.code == NODE_UNAVAILABLE:
        return f"{site} failed: its connection was lost"
    cause = next((line for line in reversed(lines) if any(map(str.isalpha, line))), lines[-1])
    return f"{site} failed: {FLOWER_ERROR_PATTERN.sub(r'\1: \2', cause).rstrip('.')}"


def _find_stable_nodes(grid: Grid, timestamp: float) -> set[int]:
    """Returns the ids of the online nodes that have not restarted, and so lost their message, since then."""
    return {
        node.node_id
        for node in grid.get_nodes()
        # Only a lab's nodes have names, or restart.
        if not node.name or datetime.fromisoformat(node.last_activated_at).timestamp() <= timestamp
    }


def _pack_messages(messages: Sequence[Message], ttl: float, traffic: Traffic) -> dict[int, Message]:
    """Returns packed copies by node id, as Flower sends a Message once. Shared content is packed once."""
    packed: dict[int, tuple[RecordDict, int]] = {}
    copies = {}
    for message in messages:
        content, node_id = message.content, message.metadata.dst_node_id
        if (key := id(content)) not in packed:
            content = content if is_packed(content) else repack_content(content, packed=True)
            packed[key] = content, count_content_bytes(content)
        content, byte_count = packed[key]
        traffic.downloaded += byte_count
        copies[node_id] = Message(content, node_id, message.metadata.message_type, ttl=ttl)
    return copies


@contextmanager
def _open_puller(grid: Grid, thread_count: int) -> Iterator[Callable[[list[str]], Iterable[Message]]]:
    """Yields a `pull_messages` that returns within a second.

    A deployed Grid's blocks for minutes on an interrupted upload, and withholds the other replies with it.
    So each reply is pulled in a separate thread, which can be abandoned.
    """
    if not is_deployed(grid):
        yield grid.pull_messages
        return
    pool = ThreadPoolExecutor(thread_count)
    futures: dict[str, Future[Iterable[Message]]] = {}

    def pull_replies(message_ids: list[str]) -> list[Message]:
        time.sleep(min(len(message_ids) / MAX_PULLS_PER_SECOND, 0.5))
        for message_id in set(message_ids) - futures.keys():
            futures[message_id] = pool.submit(grid.pull_messages, [message_id])
        done, _ = wait([futures[message_id] for message_id in message_ids], timeout=0.2)
        finished = [futures.pop(message_id) for message_id in message_ids if futures[message_id] in done]
        return [reply for future in finished for reply in future.result()]

    try:
        yield pull_replies
    finally:
        pool.shutdown(wait=False)


def exchange_messages(
    grid: Grid, messages: Sequence[Message], timeout: float, traffic: Traffic
) -> dict[int, Message]:
    """Sends at most one message to each node, and returns the replies of `timeout` seconds by node id.

    A node that goes offline or restarts gets a NODE_UNAVAILABLE error as its reply. Updates `traffic`.
    """
    if not messages:
        return {}
    start_time, sent_at, next_check = time.monotonic(), time.time(), NODE_CHECK_SECONDS
    pending, replies = _pack_messages(messages, timeout, traffic), {}
    list(grid.push_messages(list(pending.values())))
    with _open_puller(grid, len(pending)) as pull_replies:
        while pending and (elapsed := time.monotonic() - start_time) < timeout:
            for reply in pull_replies([message.metadata.message_id for message in pending.values()]):
                # The SuperLink authenticates the sender, but lets any node reply to any message, repeatedly.
                message = pending.get(node_id := reply.metadata.src_node_id)
                if message and message.metadata.message_id == reply.metadata.reply_to_message_id:
                    replies[node_id] = reply
                    del pending[node_id]
            if elapsed > next_check:
                next_check += NODE_CHECK_SECONDS
                for node_id in pending.keys() - _find_stable_nodes(grid, sent_at):
                    replies[node_id] = Message(Error(NODE_UNAVAILABLE), reply_to=pending.pop(node_id))
            if pending:  # `Grid.send_and_receive` would poll only every three seconds
                time.sleep(min(0.01 + max(elapsed - 1, 0) / 50, 0.5))
    sizes = [count_content_bytes(reply.content) for reply in replies.values() if reply.has_content()]
    traffic.exchanges += 1
    traffic.uploaded += sum(sizes)
    traffic.largest_upload = max([traffic.largest_upload, *sizes])
    return replies
