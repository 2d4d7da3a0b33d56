"""Keeping what a consumer holds.

RabbitMQ takes messages back from a connection that is silent, and from one that has held any of
them for `consumer_timeout`. An answer rules out the first, and a stand-in starts the second afresh.
"""

import asyncio
import re
import time
from contextlib import suppress

from ..._util.logs import Logger
from ...messenger.errors import TransportError
from .consumer import Consumer
from .copier import Copier

logger = Logger("nexus_trio.transports")

_TIMED_OUT = re.compile(r"acknowledgement .* timed out\. Timeout value used: (\d+) ms")


class Renewer:
    def __init__(self, consumer: Consumer, copier: Copier, consumer_timeout: float) -> None:
        self._consumer = consumer
        self._copier = copier
        self._timeout = consumer_timeout

    @property
    def consumer_timeout(self) -> float:
        """A policy can set it lower than the DSN says, which shows only when it has struck."""
        timed_out = _TIMED_OUT.search(self._consumer.connection.end_reason)
        return min(self._timeout, int(timed_out[1]) / 1000) if timed_out else self._timeout

    async def renew(self) -> None:
        """Afterwards, what the consumer still holds is ours for a lease and a half."""
        connection = self._consumer.connection
        try:
            if connection.alive:
                await self._consumer.barrier(connection.liveness_timeout)
                await self._refresh(3 / 4)
        except TransportError:
            if connection.alive:  # otherwise all that it held is recalled
                raise

    async def run(self) -> None:
        """Renews by itself, since the receiver knows nothing of what waits in the buffer."""
        consumer = self._consumer
        while consumer.connection.alive:
            await asyncio.sleep(min(1, self._timeout / 8))
            try:
                await self._refresh(1 / 2)
            except TransportError as error:
                logger.warning("Could not renew messages before consumer_timeout: %s", error)
                await asyncio.sleep(self._timeout / 16)
            consumer.forget_sizes()
            if not consumer.unacked and consumer.subscriptions.unconfirmed_for > 1:
                with suppress(TransportError):  # it notices a silent node before the heartbeat does
                    await consumer.barrier()

    async def _refresh(self, share: float) -> None:
        """Start `consumer_timeout` afresh for all that have used this share of it."""
        if old := self._consumer.held_since(time.monotonic() - share * self._timeout):
            await self._copier.refresh(old)
