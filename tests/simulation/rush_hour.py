"""Hundreds of messages, several handlers and workers, small caps, long retries, recycles and kills.

Besides order and loss, it checks time: no retry runs early, and a message that could run does run.
"""

import math
import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import attrs
import trio

from nexus_trio import JsonSerializer, RetryAfter, RetryPolicy, Worker
from nexus_trio.transports.memory import MemoryBroker, MemoryTransport
from tests.simulation.lives import capped_run
from tests.simulation.oracle import Oracle
from tests.simulation.shop import Click, Order, Payment

KINDS = [Order, Click, Payment]
SERIALIZER = JsonSerializer(*KINDS)
#: For so long, a message may wait while a handler for it is free.
PATIENCE = 5


@attrs.define
class Handler:
    concurrency: int
    seconds: float


class RushHour:
    def __init__(self):
        self.oracle, self.broker = Oracle(), MemoryBroker()
        self.handlers = {
            kind: Handler(random.choice([1, 3, 8]), random.choice([0, 0.05, 0.3, 1, 2]))
            for kind in random.sample(KINDS, random.randint(1, 3))
        }
        slots = sum(each.concurrency for each in self.handlers.values())
        self.cap = random.choice([2 * slots + 2, 4 * slots + 10, 10_000])
        self.workers = random.choice([1, 1, 2])
        # A handler's own key promises flow only in one worker, and only up to the caps.
        may_have_keys = self.workers == 1 and self.cap == 10_000
        self.keyed = {kind for kind in self.handlers if may_have_keys and random.random() < 0.6}
        self.policy = RetryPolicy(2, random.choice([0.5, 20]), max_delay=100, jitter=0)
        self.messages = self._draw_messages()
        failing = random.choice([0, 0.05, 0.5])
        self.mishaps = {
            m: random.choices(["raise", 1, 40], k=random.randint(1, 2))
            for m in self.messages
            if random.random() < failing
        }
        self.killers = set(random.sample(self.messages, random.choice([0, 0, 0, 1, 2])))
        self.oracle.parked = self.parked
        self.unfinished = dict.fromkeys(self.messages)
        self.due = defaultdict(float)
        self.attempts, self.crashes = Counter(), Counter()
        self.running, self.lives = {}, set()

    def _draw_messages(self):
        """Runs of one type and one key, since a backlog is what holds others up."""
        messages, count = [], random.randint(40, 250)
        while len(messages) < count:
            kind, keys = random.choice(list(self.handlers)), random.choice(["", "", "a", "bcdefg"])
            for _ in range(random.choice([1, 5, 40])):
                messages.append(kind(len(messages), random.choice(keys) if keys else None))
        return messages

    def parked(self):
        return {SERIALIZER.decode(m.body, m.headers) for m in self.broker.failed.values()}

    async def run(self):
        producer = MemoryTransport(SERIALIZER, self.broker)
        await producer.send_many(self.messages, key=lambda message: message.key)
        for message in self.messages:
            if message.key is not None:
                self.oracle.keep_in_order(message)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_progress, nursery.cancel_scope)
            async with trio.open_nursery() as workers:
                for _ in range(self.workers):
                    workers.start_soon(self._keep_restarting)
            nursery.cancel_scope.cancel()
        self.oracle.verdict()
        assert self.parked() == self.killers
        assert set(self.unfinished) <= self.killers
        if not self.crashes:
            assert set(self.oracle.finished.values()) == {1}

    async def _keep_restarting(self):
        kills = random.choice([0, 0, 1, 2])
        while self.broker.entries:
            limits = random.choice([{}, {"message_limit": 25}, {"time_limit": 15}])
            kills -= 1
            await Life(self).live(limits, random.uniform(0.1, 10) if kills >= 0 else math.inf)

    async def handle(self, life, message):
        now, oracle, handler = trio.current_time(), self.oracle, self.handlers[type(message)]
        oracle.expect(now > self.due[message] - 1e-6, f"{message} ran before its retry was due")
        name = f"{type(message).__name__} of {id(life)}"
        with oracle.call(name, [message], concurrency=handler.concurrency):
            self.running[message] = life
            try:
                await trio.sleep(handler.seconds)
                if message in self.killers:
                    # Not at the moment at which another call ends, whose outcome it could outrun.
                    await trio.sleep(random.uniform(0.001, 0.002))
                    life.die()
                    await trio.sleep_forever()
            finally:
                del self.running[message]
            if self.mishaps.get(message):
                self._go_wrong(message, self.mishaps[message].pop())
        self.unfinished.pop(message, None)

    def _go_wrong(self, message, mishap):
        self.attempts[message] += mishap == "raise"
        wait = self.policy.wait_after(self.attempts[message]) if mishap == "raise" else mishap
        self.due[message] = trio.current_time() + wait
        raise OSError("no luck") if mishap == "raise" else RetryAfter(wait)

    async def _watch_progress(self, history):
        waiting_since = {}
        await trio.sleep(0.013)  # not at the very moments at which one call makes way for the next
        while not self.oracle.broken:
            await trio.sleep(1)
            now = trio.current_time()
            waiting_since = {m: waiting_since.get(m, now) for m in self._could_run(now)}
            for message, since in waiting_since.items():
                self.oracle.expect(now - since < PATIENCE, f"{message} could run, and does not")
        history.cancel()

    def _could_run(self, now):
        for message in self.parked():
            self.unfinished.pop(message, None)
        if any(self.crashes[message] >= 3 for message in self.unfinished):
            return  # a suspect's last run has a worker to itself
        busy = Counter((life, type(message)) for message, life in self.running.items())
        free = {
            kind
            for life in self.lives
            for kind, handler in self.handlers.items()
            if life.is_taking_work and busy[life, kind] < handler.concurrency
        }
        keys = set()
        for message in self.unfinished if free else ():
            is_next = message.key is None or message.key not in keys
            keys.add(message.key)
            is_due = self.due[message] <= now and message not in self.running
            if is_next and is_due and type(message) in free and self.crashes[message] < 2:
                yield message


class Life:
    """One pretended process."""

    def __init__(self, history):
        self._history = history
        self._transport = MemoryTransport(SERIALIZER, history.broker, redeliver_timeout=math.inf)
        self._scope = trio.CancelScope()
        self._handle = None
        self._limit = math.inf
        self._dead = False

    @property
    def is_taking_work(self):
        if self._handle is None or self._dead or self._handle.stop_reason is not None:
            return False
        totals = self._handle.statistics()  # near its limit, it keeps slots free on purpose
        return totals.processed + totals.in_flight < self._limit

    async def live(self, limits, killed_after):
        history, worker = self._history, Worker("memory://", retry=self._history.policy)
        for kind, handler in history.handlers.items():

            async def handle(message):
                await history.handle(self, message)

            handle.__annotations__["message"] = kind
            key = (lambda message: message.id) if kind in history.keyed else None
            worker.handler(concurrency=handler.concurrency, key=key)(handle)
        worker.connect = self._connect
        self._limit = limits.get("message_limit", math.inf)
        history.lives.add(self)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._die_after, killed_after)
            with self._scope:
                run = capped_run(worker, None, limits, None, max_in_flight=history.cap)
                await run.run(self, None, False)
            nursery.cancel_scope.cancel()
        history.lives.remove(self)

    def started(self, handle):
        self._handle = handle

    @asynccontextmanager
    async def _connect(self, name):
        try:
            yield self._transport
        finally:
            self._transport.close()

    async def _die_after(self, seconds):
        await trio.sleep(seconds)
        # A kill from outside cannot be told from the work of a suspect that runs alone.
        if not any(self._history.crashes[each] >= 3 for each in self._history.unfinished):
            self.die()

    def die(self):
        history, self._dead = self._history, True
        self._transport.get = self._transport.wait = lambda *_: trio.sleep_forever()
        self._scope.cancel()
        history.crashes[None] += 1
        for entry in list(history.broker.leased.values()):
            if entry.holder.receipt is self._transport.receipt:
                history.crashes[history.messages[entry.id - 1]] += 1
                entry.suspect = True
                history.broker.hand_back(entry)


async def rush_hour():
    with trio.fail_after(20_000):
        await RushHour().run()
