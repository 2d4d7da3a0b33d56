"""Sending through a running worker's own connections."""

from collections.abc import Mapping
from datetime import datetime

from ..messenger.delays import Delay
from ..messenger.transport import Key, Transport
from .endpoint import choose_endpoint


class Sender:
    def __init__(self, transports: Mapping[str, Transport]) -> None:
        self.transports = transports

    async def send(
        self,
        message: object,
        *,
        to: str | None = None,
        key: Key = None,
        delay: Delay = 0,
        at: datetime | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Return once the endpoint `to` has `message`. The current trace is carried on.

        `to` may be left out if there is one endpoint, or one named "default".
        """
        transport = self.transports[choose_endpoint(self.transports, to)]
        await transport.send(message, key=key, delay=delay, at=at, headers=headers)
