"""This worker as a member of its consumer group: joining, rebalances and leaving."""

import asyncio
import itertools
from collections.abc import Callable, Collection

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition

from ..._util.logs import Logger
from ...messenger.errors import TransportError
from .assignment import Assignment
from .clients import Clients, make, talking_to
from .ledger import Ledger
from .lifetime import STOP_SECONDS, start, stop_member
from .poller import Poller

logger = Logger("nexus_trio.kafka")

_PROBE_SECONDS = 5


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """One life in the group. After a fatal error, the transport makes a new one."""

    def __init__(self, clients: Clients, on_recall: Callable[[], None]) -> None:
        self._clients = clients
        self._settings = settings = clients.settings
        # We seek by ourselves, so that nothing is ever skipped in silence.
        self._consumer = make(
            AIOKafkaConsumer, settings, group_id=settings.require_group(), auto_offset_reset="none"
        )
        self.assignment = Assignment(self._consumer, settings, on_recall)
        self._partitions = self.assignment.partitions.values()
        self._loading: asyncio.Task[None] | None = None
        self._closing = False
        #: What ended the polling for good.
        self.fatal: Exception | None = None
        self._task = asyncio.create_task(self._run())

    async def wait(self) -> None:
        """Return when a `get` has something to give or to raise."""
        self.assignment.is_awaited = True
        self.assignment.notify()
        await self.assignment.until(lambda: self.fatal or self.assignment.has_news())

    async def close(self) -> None:
        self._closing = True
        self.assignment.notify()
        tasks = [task for task in (self._task, self._loading) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._leave(STOP_SECONDS)
        await stop_member(self._consumer)

    async def _run(self) -> None:
        upkeep = asyncio.create_task(self._keep_up())
        try:
            async with talking_to(self._settings):
                await start(self._consumer)
            self.assignment.coordinator.attach()
            topics = [self._settings.topic, self._settings.failed_topic]
            self._consumer.subscribe(topics, listener=self)
            await Poller(self._consumer, self._clients, self.assignment).run()
        except Exception as error:
            self.assignment.report(error)
            self.fatal = self.assignment.trouble
        finally:
            upkeep.cancel()

    async def _keep_up(self) -> None:
        """Commit past gaps, such as transaction markers, and find out why nothing is coming."""
        for second in itertools.count(1):
            await asyncio.sleep(1)
            try:
                async with talking_to(self._settings):
                    for partition in list(self._partitions):
                        if partition.delivering:
                            position = await self._consumer.position(partition.name)
                            if partition.delivering:
                                partition.reached(position)
                    await self.assignment.commit()
                    if self.assignment.trouble is not None or second % _PROBE_SECONDS == 0:
                        await self._clients.partitions(self._settings.topic)
                        if self._loading is None or self._loading.done():
                            self.assignment.trouble = None
            except TransportError as error:
                self.assignment.report(error)

    # Rebalances

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # In a task of its own, since there are no heartbeats until this returns.
        self._consumer.pause(*assigned)
        if not self._closing:
            self._loading = asyncio.create_task(self._load(sorted(assigned)))

    async def _load(self, names: list[TopicPartition]) -> None:
        """Pick up where the last owner left off."""
        while names:
            try:
                async with talking_to(self._settings):
                    ledgers = await self._clients.ledgers(names)
                    async with self._clients.reader() as reader:
                        begins = await reader.beginning_offsets(names)
                        ends = await reader.end_offsets(names)
            except Exception as error:
                self.assignment.report(error)
                await asyncio.sleep(1)
                continue
            for name in names:
                ledger = ledgers.get(name) or Ledger(self._settings.start_at(name, begins, ends))
                ledger.tail_end = min(ledger.tail_end, ends[name])
                self.assignment.own(name, ledger)
            self.assignment.trouble = None
            break
        own = [str(name.partition) for name in names if name.topic == self._settings.topic]
        logger.info("Assigned partitions of %s: %s", self._settings.topic, ", ".join(own) or "none")

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Hand back what has not started, let the rest finish for a bounded time, and commit."""
        self._stop_delivering()
        try:
            async with asyncio.timeout(self._settings.drain_timeout):
                await self.assignment.until(lambda: self._closing or not self._held())
        except TimeoutError:
            logger.warning(
                "%d message(s) outlasted the drain_timeout of a rebalance, and will be repeated",
                self._held(),
            )
        await self._leave(_PROBE_SECONDS)

    def _held(self) -> int:
        return sum(partition.held for partition in self._partitions)

    def _stop_delivering(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        self.assignment.stop_delivering(list(self._partitions))

    async def _leave(self, seconds: float) -> None:
        self._stop_delivering()
        for partition in (partitions := list(self._partitions)):
            partition.end_cleanly()
        try:
            async with talking_to(self._settings, seconds):
                await self.assignment.commit()
        except TransportError as error:
            logger.warning("The last commit failed, so messages may be repeated: %s", error)
        self.assignment.drop(partitions)
