"""The ClientApp: decodes each message, finds the node's site, and encodes the reply or the error."""

import threading
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedslim_app.lab.node import build_lab_node
from fedslim_app.site.handlers import handle_request
from fedslim_app.site.log import LOG_NAME, SiteLog
from fedslim_app.site.node import build_simulated_node, get_node_count
from fedslim_app.site.window_cache import WindowCache
from strategies.runtime.arrays import InvalidReplyError
from strategies.runtime.flower_internals import SUPERLINK_NODE_ID
from strategies.runtime.payloads import (
    NODE_COUNT,
    SITE_FAILED,
    Request,
    build_reply_content,
    is_packed,
    read_content_arrays,
    read_content_config,
)
from strategies.runtime.records import decode_model
from strategies.runtime.run_info import RUN_INFO, RunInfo
from tasks.data.task import Source
from tasks.errors import FedslimError
from tasks.process import enable_memory_retention, process_settings

_REGISTRATION_LOCK = threading.Lock()
_WORKER_CACHE = WindowCache()


class SiteApp(ClientApp):
    """The ClientApp for all of fedslim's methods, and for Flower's strategies.

    `source` holds the recordings if this process has already opened them. `arguments` go to `ClientApp`.
    """

    def __init__(self, source: Source | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cache = WindowCache(source)
        self._actions: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Flower sends a Ray worker a new copy of the app with every message, so the worker keeps the cache.
        vars(self).update(state, cache=_WORKER_CACHE)

    def __call__(self, message: Message, context: Context) -> Message:
        # Handlers are registered on first use, since each method defines its actions.
        action = message.metadata.message_type
        with _REGISTRATION_LOCK:
            if action not in self._actions:
                category, _, name = action.partition(".")
                register = {"train": self.train, "evaluate": self.evaluate, "query": self.query}[category]
                register(name or "default")(self._handle_message)
                self._actions.add(action)
        with process_settings():
            enable_memory_retention()
            return super().__call__(message, context)

    def _handle_message(self, message: Message, context: Context) -> Message:
        node_config, action, content = context.node_config, message.metadata.message_type, message.content
        is_lab = "site" in node_config
        log_path = Path(str(node_config["state"]), LOG_NAME) if "state" in node_config else None
        log = SiteLog(str(node_config.get("site", "A node")), log_path, private=is_lab)
        try:
            if (sender_id := message.metadata.src_node_id) != SUPERLINK_NODE_ID:
                # The SuperLink also relays messages from one node to another.
                raise FedslimError(f"Ignored a message from node {sender_id}, which is not the server.")
            if action == NODE_COUNT:
                metrics = {"num-partitions": get_node_count(context)}
                return Message(build_reply_content({}, 0, metrics, packed=False), reply_to=message)
            config = read_content_config(content)
            run = decode_model(config, RUN_INFO, RunInfo) if RUN_INFO in config else None
            node = (build_lab_node if is_lab else build_simulated_node)(context, run, self.cache)
            if not is_lab:
                log = SiteLog(
                    node.name, Path(node.run.traceback) if node.run.traceback else None, private=False
                )
            reply = handle_request(node, action, Request(read_content_arrays(content), config), log)
            return Message(build_reply_content(*reply, packed=is_packed(content)), reply_to=message)
        except Exception as error:
            reason = str(error) if isinstance(error, InvalidReplyError) else log.redact_error(error)
        return Message(Error(SITE_FAILED, f"{log.site} failed: {reason}"), reply_to=message)


app = SiteApp()
