"""One `ask` as its sender sees it, with its span and its counters."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._util.checks import require_positive
from .._util.errors import ConfigurationError
from .._util.logs import duration
from .._util.otel import get_meter
from .envelope import Outgoing
from .replies import CORRELATION_HEADER, reply_reader
from .sends import Send
from .tracing import asking_span

ASK_SECONDS = 30

COUNTERS = {
    "nexus.messenger.asks.sent": "Messages sent with ask",
    "nexus.messenger.asks.resolved": "Asks that got their reply",
    "nexus.messenger.asks.timed_out": "Asks that got no reply in time",
}


class AskCounters:
    """Those of one worker or producer."""

    def __init__(self) -> None:
        #: By the counter's name and the endpoint's.
        self.totals = Counter[tuple[str, str]]()
        self._counters: dict[str, Any] = {}

    def add(self, outcome: str, endpoint: str) -> None:
        name = f"nexus.messenger.asks.{outcome}"
        if name not in self._counters:
            self._counters[name] = get_meter(None).create_counter(name, "{ask}", COUNTERS[name])
        self._counters[name].add(1, {"nexus.endpoint": endpoint})
        self.totals[name, endpoint] += 1


class Ask:
    """Its maker sends `question` and calls `sent`, waits for the reply, and calls `answer`."""

    def __init__(
        self, send: Send, reply: Any, timeout: float, endpoint: str, counters: AskCounters
    ) -> None:
        require_positive("timeout", timeout)
        if send.swaps:
            raise ConfigurationError("ask takes no `unique`, since a duplicate would get no reply")
        self.id = secrets.token_hex(16)
        [message] = send.batch
        headers = {**message.headers, CORRELATION_HEADER: self.id}
        self.question = send._replace(batch=[Outgoing(message.body, headers, message.key, self.id)])
        self.timeout = timeout
        self._read = reply_reader(reply)
        self.endpoint = endpoint
        self._counters = counters

    @contextmanager
    def traced(self) -> Iterator[None]:
        with asking_span({"nexus.endpoint": self.endpoint, "messaging.message.id": self.id}):
            yield

    def sent(self) -> None:
        self._counters.add("sent", self.endpoint)

    def answer(self, reply: bytes | str | None) -> Any:
        """Takes what `Replies.wait` returns."""
        self._counters.add("resolved" if isinstance(reply, bytes) else "timed_out", self.endpoint)
        if not isinstance(reply, bytes):
            why = f"; it could not be read: {reply}" if reply else ""
            raise TimeoutError(
                f"no reply came within {duration(self.timeout)}, though the message may still be "
                f"handled{why}"
            )
        return self._read(reply)
