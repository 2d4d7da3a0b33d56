"""This worker as a member of its consumer group: joining, rebalances and leaving."""

import asyncio
import itertools
from collections.abc import Callable, Collection

from aiokafka import ConsumerRebalanceListener, TopicPartition

from ..._util.errors import NexusError
from ..._util.logs import Logger
from ...kafka._repairs import STOP_SECONDS, Consumer, Topic, network_of, start, stop_member
from ...messenger.errors import TransportError
from .assignment import Assignment
from .clients import Clients
from .errors import talking_to
from .failed import FailedTopic
from .ledger import Ledger, Origin, origin_of, was_made_anew
from .poller import Poller
from .preparing import prepare

logger = Logger("nexus_trio.kafka")

_PROBE_SECONDS = 5


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """One life in the group. After a fatal error, the transport makes a new one."""

    def __init__(
        self, clients: Clients, failed: FailedTopic, on_recall: Callable[[], None]
    ) -> None:
        self._clients = clients
        self._failed = failed
        self._settings = settings = clients.settings
        # We seek by ourselves, so that nothing is ever skipped in silence.
        self._consumer = settings.make(
            Consumer, group_id=settings.require_group(), auto_offset_reset="none"
        )
        network_of(self._consumer).creates_topics = False  # or the failed topic would expire
        self.assignment = Assignment(self._consumer, settings, on_recall)
        self._partitions = self.assignment.partitions.values()
        self._loading: asyncio.Task[None] | None = None
        #: By topic, the first id that this member saw.
        self._origins: dict[str, Origin] = {}
        #: The failed topic's partition and its `finishes`, when its commit was last copied.
        self._copied: tuple[object, int] | None = None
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
            self._consumer.keep_commits()
            self._consumer.give_raw_records(self._settings.topic)
            topics = [self._settings.topic, self._settings.failed_topic]
            self._consumer.subscribe(topics, listener=self)
            await Poller(self._consumer, self._clients, self._failed, self.assignment).run()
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
                # First, since commits fail for as long as a topic is missing.
                trouble = self.assignment.trouble or self.assignment.unchecked
                if probing := trouble is not None or second % _PROBE_SECONDS == 0:
                    await self._probe()
                async with talking_to(self._settings):
                    for partition in list(self._partitions):
                        if partition.delivering:
                            position = await self._consumer.position(partition.name)
                            if partition.delivering:
                                partition.reached(position)
                    await self.assignment.commit()
                if probing and (self._loading is None or self._loading.done()):
                    self.assignment.trouble = None
                await self._copy_commit(_PROBE_SECONDS)
            except NexusError as error:
                self.assignment.report(error)

    async def _probe(self) -> None:
        """Notice what no fetch tells us: a topic that is new, has grown, or lacks a leader."""
        source = await self._clients.topic(self._settings.topic)
        self._notice(await self._clients.with_id(source))
        if failed := await self._clients.find_topic(name := self._settings.failed_topic):
            self._notice(failed := await self._clients.with_id(failed))
        if failed is None or was_made_anew(self._origins.get(name), failed):
            failed = await prepare(self._clients)
            self._origins[name] = origin_of(failed)
            self._notice(failed)
        self.assignment.unchecked = None

    def _notice(self, topic: Topic) -> None:
        self._origins[topic.name] = self._origins.get(topic.name) or origin_of(topic)
        if len(self._consumer.partitions_for_topic(topic.name) or ()) != len(topic.leaders):
            network_of(self._consumer).force_metadata_update()
        for partition in list(self._partitions):
            ours = partition.delivering and partition.name.topic == topic.name
            if ours and was_made_anew(partition.ledger.origin, topic):
                self.assignment.start_over(partition, _from_the_start(partition.name, topic))
            elif ours:
                partition.adopt(origin_of(topic))
        if topic.name == self._settings.topic:
            networks = network_of(self._consumer), network_of(self._clients.admin)
            nodes = set(topic.leaders.values())
            away = {-1, *(node for node in nodes if any(n.cannot_reach(node) for n in networks))}
            assigned = self._consumer.assignment()
            self.assignment.leaderless = [n for n in assigned if topic.leaders.get(n) in away]
            self.assignment.notify()

    async def _copy_commit(self, seconds: float) -> None:
        """Note handled requeues in the failed topic too, in case the group is deleted."""
        partition = self.assignment.partitions.get(TopicPartition(self._settings.failed_topic, 0))
        if partition is None or not partition.finishes or partition.committed is None:
            return
        if (state := (partition, partition.finishes)) != self._copied and not partition.unsaved:
            try:
                async with talking_to(self._settings, seconds):
                    await self._failed.copy_commit(partition.committed)
                self._copied = state
            except TransportError as error:
                logger.warning("Could not note which requeued messages are handled: %s", error)

    # Rebalances

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # In a task of its own, since there are no heartbeats until this returns.
        self._consumer.pause(*assigned)
        if not self._closing:
            self._loading = asyncio.create_task(self._load(sorted(assigned)))

    async def _load(self, names: list[TopicPartition]) -> None:
        """Pick up where the last owner left off."""
        waiting, pause = names, 0.05
        while waiting:
            try:
                await self._load_some(waiting)
                self.assignment.trouble = None
            except Exception as error:
                self.assignment.report(error)
            if waiting := [name for name in waiting if name not in self.assignment.partitions]:
                await asyncio.sleep(pause := min(2 * pause, 1))
        own = [str(name.partition) for name in names if name.topic == self._settings.topic]
        logger.info("Assigned partitions of %s: %s", self._settings.topic, ", ".join(own) or "none")

    async def _load_some(self, names: list[TopicPartition]) -> None:
        """Leaves out those that have no leader, so that they hold up no others."""
        for topic_name in (self._settings.topic, self._settings.failed_topic):
            if its := [name for name in names if name.topic == topic_name]:
                topic = await self._clients.with_id(await self._clients.topic(topic_name))
                self._notice(topic)
                ledgers = await self._clients.ledgers(its)
                for name, offsets in (await self._clients.known_ranges(topic, its)).items():
                    ledger = ledgers.get(name) or await self._first_ledger(name, topic, offsets)
                    if was_made_anew(ledger.origin, topic):
                        ledger = _from_the_start(name, topic)
                    ledger.origin = origin_of(topic) or ledger.origin
                    ledger.tail_end = min(ledger.tail_end, offsets.stop)
                    self.assignment.own(name, ledger)

    async def _first_ledger(self, name: TopicPartition, topic: Topic, offsets: range) -> Ledger:
        """For a partition that has no commit."""
        if name == (self._settings.failed_topic, 0):
            return await self._failed.copied_ledger() or Ledger(offsets.start)
        # All that is in a new topic came after this member, even if that starts at the latest.
        is_new = was_made_anew(self._origins[topic.name], topic)
        return Ledger(offsets.start if is_new else self._settings.start_in(offsets))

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
        self.assignment.leaderless = []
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
        else:
            await self._copy_commit(seconds)
        self.assignment.drop(partitions)


def _from_the_start(name: TopicPartition, topic: Topic) -> Ledger:
    logger.error("%s was deleted and made anew; reading partition %d from its start", *name)
    return Ledger(0, origin_of(topic))
