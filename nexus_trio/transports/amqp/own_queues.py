"""The queues that this transport keeps beside a work queue. They are of that queue's type."""

import secrets
from collections.abc import Container
from itertools import islice
from typing import Any

from ...messenger.errors import TransportError
from . import quorum, topology
from .connection import Connection, RefusedError
from .methods import DeclareQueue, DeleteQueue
from .topology import skip_if_down

#: The wait queues, and for how many seconds a retry may stay in each before it is moved on.
_WAITS = {"1s": 1, "5s": 5, "30s": 30, "3m": 180, "20m": 1200, "2h": 7200}


class OwnQueues:
    def __init__(self, queue: str) -> None:
        self.queue = queue
        self.failed = f"{queue}.failed"
        #: How the other names begin, so that one permission covers them.
        self.prefix = f"{queue}.held."
        self.waits = {f"{self.prefix}wait.{name}": seconds for name, seconds in _WAITS.items()}
        #: The holding queues that are known to exist.
        self.holdings: list[str] = []
        self.is_quorum = False
        self._new = quorum.NewQueues(self._flag_name)

    def wait_queue(self, seconds: float, stuck: Container[str]) -> str:
        """The one with the longest stay that is within `seconds`, or else a very short one."""
        fitting = [name for name, stay in reversed(self.waits.items()) if stay <= seconds]
        choices = [*fitting, *islice(self.waits, 2)]
        return next((name for name in choices if name not in stuck), choices[0])

    async def prepare(self, connection: Connection) -> None:
        """Declare them all, and so try each permission that a worker needs."""
        try:
            self.is_quorum = await topology.is_quorum(connection, self.queue)
            # To name a dead-letter exchange, one must be allowed to read here and to write there.
            trial = f"{self.prefix}trial.{secrets.token_hex(4)}"
            arguments: dict[str, Any] = {"x-queue-type": "classic", "x-dead-letter-exchange": ""}
            await connection.request(DeclareQueue(0, trial, exclusive=True, arguments=arguments))
            await connection.request(DeleteQueue(0, trial))
            for name in self.failed, *self.waits, self._holding_name(0):
                with skip_if_down():
                    await self.declare(connection, name)
        except RefusedError as error:
            if error.says("ACCESS_REFUSED"):
                raise TransportError(
                    f"{error}. A worker must be allowed to read {self.queue}, to configure "
                    f"{self.failed}, to configure and read {self.prefix}*, and to write to "
                    "amq.default"
                ) from None
            raise
        await self.find_holdings(connection)

    async def declare(self, connection: Connection, name: str) -> None:
        """Nothing is meant to expire in them. Should a policy say otherwise, it goes home."""
        if self.is_quorum:
            arguments = quorum.dead_lettering("", self.queue)
            await self._new.declare(
                connection, name, quorum.ARGUMENTS if name == self.failed else arguments
            )
        elif await topology.find_queue(connection, name) is None:
            home = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.queue}
            arguments = {"x-queue-type": "classic", **({} if name == self.failed else home)}
            await connection.request(DeclareQueue(0, name, durable=True, arguments=arguments))

    async def wait_saved(self, connection: Connection, name: str) -> None:
        if self.is_quorum:
            await self._new.wait_saved(connection, [name])

    def _flag_name(self, name: str) -> str:
        return f"{self.prefix}failed.saved" if name == self.failed else f"{name}.saved"

    # Holding queues

    async def find_holdings(self, connection: Connection) -> None:
        """AMQP cannot list queues, so it asks for the next until one is missing."""
        while True:
            number = len(self.holdings)
            with skip_if_down():
                if await topology.find_queue(connection, self._holding_name(number)) is None:
                    return
            self._add_holding(number)

    async def holding(self, connection: Connection, number: int) -> str:
        """Declare it. All below it must be known."""
        with skip_if_down():
            await self.declare(connection, self._holding_name(number))
        self._add_holding(number)
        return self.holdings[number]

    async def keep_spares(self, connection: Connection) -> None:
        """Two for each worker, and one more, since no quorum queue can be made while a node hangs.

        That is just when all need one, and when those that were on that node need a second.
        """
        found = await topology.find_queue(connection, self.queue)
        workers = max(1, (found and found.consumer_count) or 0)
        await self.find_holdings(connection)
        for number in range(len(self.holdings), 2 * workers + 1):
            await self.holding(connection, number)
        await self._new.wait_saved(connection, list(self.holdings))

    def _add_holding(self, number: int) -> None:
        if number == len(self.holdings):  # or another task has found it meanwhile
            self.holdings.append(self._holding_name(number))

    def _holding_name(self, number: int) -> str:
        return f"{self.prefix}worker.{number}"

    # Counting

    async def count_waiting(self, connection: Connection) -> int:
        """From the top, as the messages move."""
        return await topology.count_all(connection, reversed(self.waits))

    async def count_orphans(self, connection: Connection) -> int:
        """What dead workers have left in their holding queues."""
        await self.find_holdings(connection)
        return await topology.count_all(connection, self.holdings)
