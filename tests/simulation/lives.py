"""One life of the worker, on queues that outlast it, with an auditor at the broker's door."""

import copy
import math
import random
from collections import Counter
from contextlib import asynccontextmanager

import attrs
import trio

from nexus_trio import LifecycleThresholds, TransportError
from nexus_trio.testing.transport import FaultyTransport, SimulatedProcess
from nexus_trio.worker.running import Run

FLUSH_SECONDS = 2
STOPS = ("shutdown", "cancel")


def capped_run(worker, names, limits, grace, **caps):
    run = Run(worker.plan(), names, LifecycleThresholds(**limits), True, 0.1, grace)
    # A worker has no setting for these, and a history would never reach 10,000 messages.
    run._config = attrs.evolve(run._config, **caps)
    return run


class AuditedTransport(FaultyTransport):
    audit = None

    async def get(self, limit, max_bytes, skip=()):
        deliveries = await super().get(limit, max_bytes, skip)
        held, cap = len(self.held()), self.audit.max_in_flight
        self.audit.oracle.expect(held <= cap, f"{held} messages in flight, and the cap is {cap}")
        return deliveries

    async def ack(self, deliveries):
        audit = self.audit
        messages = [self.serializer.decode(each.body, each.headers) for each in deliveries]
        for message in messages:
            earned = audit.finished(message) > audit.acked[message]
            audit.oracle.expect(earned, f"{message} was acked before its handler finished")
        lost = await self._watch(super().ack(deliveries))
        audit.acked.update(messages)
        audit.processed += len(deliveries)
        return lost

    async def reject(self, failures):
        lost = await self._watch(super().reject(failures))
        self.audit.processed += len(failures)
        return lost

    async def release(self, deliveries):
        return await self._watch(super().release(deliveries))

    async def defer(self, deliveries):
        return await self._watch(super().defer(deliveries))

    async def _watch(self, settlement):
        try:
            return await settlement
        except TransportError:
            self.audit.refused_at = trio.current_time()
            raise


class AuditedLife:
    """`ending` is a field of `LifecycleThresholds`, "shutdown", "cancel" or "empty"."""

    def __init__(self, shop, brokers, faults, ending):
        self.oracle = shop.oracle
        self.max_in_flight = random.choice([1, 3, 10_000, 10_000])
        self.acked = Counter()
        self.processed = 0
        self.refused_at = -math.inf
        self._shop, self._brokers, self._faults, self._ending = shop, brokers, faults, ending
        self._finished_before = Counter(self.oracle.finished)
        self._seconds = random.choice([0.1, 1, random.uniform(0.01, 4)])
        self._limit = self._seconds if ending == "time_limit" else random.randint(1, 4)
        self._grace = random.choice([0, 0.5, 1, 10])
        self._stopping_at = math.inf
        self._left_leased = []

    def finished(self, message):
        return self.oracle.finished[message] - self._finished_before[message]

    @property
    def cut_off(self):
        """Whether the broker was away when the last settlements were due."""
        return trio.current_time() - self.refused_at < 0.2

    async def live(self):
        began, tasks = trio.current_time(), trio.lowlevel.current_statistics().tasks_living
        reason = ""
        self.oracle.new_life()
        async with trio.open_nursery() as nursery:
            self._life = SimulatedProcess(self._faults, nursery, lambda: None)
            with trio.CancelScope() as self._scope:
                reason = await self._make_run().run(self, None, False)
            nursery.cancel_scope.cancel()

        left = trio.lowlevel.current_statistics().tasks_living - tasks
        self.oracle.expect(not left, f"{left} task(s) outlived the worker")
        if not self._life.crashed:
            self._check_stop()
            self._check_limit(reason, began)

    def _make_run(self):
        worker = copy.copy(self._shop.worker)
        worker.connect = self._connect
        limits = {self._ending: self._limit} if self._ending.endswith("_limit") else {}
        names = random.choice([None, random.sample(list(self._brokers), len(self._brokers))])
        return capped_run(worker, names, limits, self._grace, max_in_flight=self.max_in_flight)

    @asynccontextmanager
    async def _connect(self, name):
        serializer = self._shop.worker.serializer_for(name)
        transport = AuditedTransport(
            self._life, serializer, self._brokers[name], 2**20, lambda sent: None
        )
        transport.audit = self
        try:
            yield transport
        finally:
            # Closing hands everything back, which would hide what the worker forgot.
            self._left_leased += [f"{name} {each.id}" for each in transport.held()]
            transport.close()

    def started(self, handle):
        self._life.nursery.start_soon(self._operate, handle)

    async def _operate(self, handle):
        with trio.move_on_after(self._seconds if self._ending in STOPS else math.inf) as patience:
            await handle.wait_stopping()
        self._stopping_at = trio.current_time()
        if patience.cancelled_caught and self._ending == "cancel":
            self._grace = 0
            self._scope.cancel()
        elif patience.cancelled_caught:
            handle.shutdown()

    def _check_stop(self):
        expect = self.oracle.expect
        late = trio.current_time() - (self._stopping_at + self._grace + FLUSH_SECONDS)
        expect(late < 1e-6, f"the worker stopped {late:.3f} s too late")
        if not self.cut_off:
            expect(not self._left_leased, f"a clean stop left {self._left_leased} leased")
            for message in self.oracle.finished:
                acked = self.acked[message] == self.finished(message)
                expect(acked, f"{message} finished, and a clean stop did not ack it")

    def _check_limit(self, reason, began):
        expect, limit = self.oracle.expect, self._limit
        if self._ending == "message_limit":
            exact = self.processed == limit if "messages" in reason else self.processed <= limit
            expect(exact, f"{self.processed} messages were processed, and the limit is {limit}")
        elif self._ending == "time_limit":
            uptime = min(self._stopping_at, trio.current_time()) - began
            exact = abs(uptime - limit) < 1e-6 if "uptime" in reason else uptime < limit + 1e-6
            expect(exact, f"it ran for {uptime} s, and the limit is {limit} s")
        if "empty" in reason:
            queued = sum(len(broker.entries) for broker in self._brokers.values())
            expect(not queued, f"it took {queued} message(s) for an empty queue")
