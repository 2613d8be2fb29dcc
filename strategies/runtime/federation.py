"""The server's exchanges with the sites, with validation and retries."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message

from strategies.runtime.arrays import COUNTS, Arrays, InvalidReplyError, get_prefixes, require_shapes
from strategies.runtime.payloads import EVALUATE, NOTES, Reply, get_site_sort_key, read_replies
from strategies.runtime.replies import decode_reply
from strategies.runtime.site_registry import SiteRegistry
from strategies.runtime.transport import describe_site_failure, exchange_messages, wait_until

type ReplyCheck = Callable[[Reply], None]  # raises InvalidReplyError


class Federation(SiteRegistry):
    """Exchanges messages with the registered sites."""

    def build_messages(
        self,
        action: str,
        arrays: Arrays | ArrayRecord,
        config: Mapping[str, Any],
        sites: Iterable[str] | None = None,
    ) -> list[Message]:
        """Builds a message of type `action` for each of `sites`, by default for all."""
        content = self.build_content(arrays, config)
        recipients = self.sites if sites is None else sites
        return [Message(content, self.nodes[site], action) for site in recipients]

    def ask(
        self,
        action: str,
        arrays: Arrays,
        config: Mapping[str, Any],
        check: ReplyCheck,
        sites: Iterable[str] | None = None,
        *,
        optional: bool = False,
    ) -> list[Reply]:
        """Calls the clients' handler for `action`, and returns the replies as `send_and_receive` does."""
        messages = self.build_messages(action, arrays, config, sites)
        return read_replies(self.send_and_receive(messages, check, optional=optional))

    def send_and_receive(
        self, messages: Iterable[Message], check: ReplyCheck, *, optional: bool = False
    ) -> list[Message]:
        """Returns the replies that pass `check`, sorted by site, and warns of the other sites.

        Unless `optional`, it retries and then raises FedslimError if fewer than `quorum` sites remain, or if
        only the failed sites have some class.
        """
        sites_by_node = {node_id: site for site, node_id in self.nodes.items()}
        pending = {sites_by_node[message.metadata.dst_node_id]: message for message in messages}
        is_broadcast = len(pending) == len(self.nodes)
        accepted: dict[str, Message] = {}
        failures: list[str] = []
        for attempt in range(self.settings.retries + 1):
            if attempt:
                self.warn(f"{'; '.join(failures[:5])}. Waiting, because the run can't go on without.")
                wait_until(partial(self._are_connected, pending), self.settings.deadline)
            replies, failures = self._exchange_once(pending, check)
            accepted |= replies
            pending = {site: message for site, message in pending.items() if site not in replies}
            site_count = len(self.nodes) - len(pending) if accepted else 0
            # A method that samples sites expects rounds without some class.
            lost_classes = self.find_exclusive_classes(pending) if is_broadcast else []
            if optional or not pending or (site_count >= self.quorum and not lost_classes):
                break
        if failures:
            self._report_failures(
                failures, self.quorum if optional else site_count, [] if optional else lost_classes
            )
        return [accepted[site] for site in sorted(accepted, key=get_site_sort_key)]

    def find_exclusive_classes(self, sites: Iterable[str]) -> list[str]:
        """Returns the sorted classes that `sites` train on and no other connected site does."""
        selected = set(sites)
        labels = {label for site in selected for label in self.summaries[site].distinct_windows}
        other_sites = self.nodes.keys() - selected
        return sorted(labels.difference(*(self.summaries[site].distinct_windows for site in other_sites)))

    def forward_notes(self, reply: Reply) -> None:
        """Reports the warnings that a site has attached to its reply."""
        for note in reply.metrics.get(NOTES, ()):
            self.warn(f"{reply.site}: {note}")

    def require_declared_uploads(self, reply: Reply) -> None:
        """Raises InvalidReplyError if an array's prefix is not in `uploads`."""
        if undeclared := sorted(get_prefixes(reply.arrays) - {*self.uploads, COUNTS}):
            raise InvalidReplyError(f"sent {', '.join(undeclared)}, which the method does not declare")

    def _are_connected(self, sites: Iterable[str]) -> bool:
        return {self.nodes[site] for site in sites} <= set(self.grid.get_node_ids())

    def _exchange_once(
        self, requests: Mapping[str, Message], check: ReplyCheck
    ) -> tuple[dict[str, Message], list[str]]:
        """Returns the valid replies by site, and a description of each other site's failure."""
        connected, timeout = set(self.grid.get_node_ids()), self.settings.deadline
        messages = [message for site, message in requests.items() if self.nodes[site] in connected]
        replies = exchange_messages(self.grid, messages, timeout, self.traffic)
        accepted, failures = {}, []
        for site, request in requests.items():
            if self.nodes[site] not in connected:
                failures.append(f"{site} is not connected")
            elif (message := replies.get(self.nodes[site])) is None:
                failures.append(f"{site} did not answer within {timeout:g} s")
            elif message.has_error():
                failures.append(describe_site_failure(site, message.error))
            else:
                try:
                    self._accept_reply(site, request.metadata.message_type, decode_reply(message), check)
                    accepted[site] = message
                except InvalidReplyError as error:
                    failures.append(f"{site} {error}")
        return accepted, failures

    def _accept_reply(self, site: str, action: str, reply: Reply, check: ReplyCheck) -> None:
        window_count, sensor_count = sum(self.summaries[site].windows.values()), len(self.task.sensors)
        if reply.site != site:
            raise InvalidReplyError(f"answered as another site, {reply.site}")
        if len(reply.sensors) != sensor_count:
            raise InvalidReplyError(f"sent a mask of {len(reply.sensors)} `sensors`; expected {sensor_count}")
        if action != EVALUATE and not 0 < reply.examples <= window_count:
            raise InvalidReplyError(f"sent {reply.examples} in `num-examples`; expected 1 to {window_count}")
        if reply.confusion is not None:
            require_shapes({"confusion": reply.confusion}, {"confusion": (len(self.task.classes),) * 2})
        self.require_declared_uploads(reply)
        check(reply)
        self.traffic.trained_windows += reply.trained_windows
        self.forward_notes(reply)
