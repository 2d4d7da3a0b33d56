"""Sending through a running worker's own connections."""

from collections.abc import Mapping
from datetime import datetime

import trio

from .._util.errors import ConfigurationError
from ..messenger.delays import Delay
from ..messenger.transport import Key, Transport
from .endpoint import Endpoint, endpoint_for


class Sender:
    def __init__(
        self, endpoints: Mapping[str, Endpoint], transports: Mapping[str, Transport]
    ) -> None:
        self._endpoints = endpoints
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
    ) -> str:
        """Return the id of `message`, once the endpoint `to` has it. The trace is carried on.

        Without `to`, it goes to the endpoint that has its class among its `types`, or else to
        the only one, or to the one named "default".
        """
        if not trio.lowlevel.in_trio_task():
            raise ConfigurationError(
                "this send works only inside Trio; use worker.async_producer()"
            )
        transport = self.transports[endpoint_for(self._endpoints, type(message), to)]
        return await transport.send(message, key=key, delay=delay, at=at, headers=headers)
