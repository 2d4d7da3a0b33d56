"""Several consumers do things at random, on Redis and on the memory broker, under one judge."""

import random
from collections import Counter

import attrs
import pytest
import trio

from nexus_trio import Failure, Outgoing
from tests.support.brokers import PLENTY, Memory, Redis, assert_counts

TYPES = ["A", "B", "C"]
KEYS = [None, None, b"a", b"a", b"b", 'c/"é'.encode(), b"\xff"]


@attrs.define
class Message:
    key: bytes | None
    type: str
    holder: object = None
    attempts: int = 0
    crashes: int = 0
    suspect: bool = False
    due: float = 0
    message_id: str | None = None


class History:
    """Does each step on a broker, and keeps what that broker has promised."""

    def __init__(self, broker, seed):
        self.broker, self.random = broker, random.Random(seed)
        self.unsettled = {}  # by number, in the order of their keys
        self.parked = {}
        self.held = {}  # for each transport, its deliveries by number
        self.sent = 0

    def line(self, key):
        return [number for number, each in self.unsettled.items() if each.key == key]

    async def send(self, transport):
        batch = []
        for _ in range(self.random.randint(1, 8)):
            message = Message(self.random.choice(KEYS), self.random.choice(TYPES))
            batch.append(Outgoing(b"%d" % self.sent, {"type": message.type}, message.key))
            self.unsettled[self.sent] = message
            self.sent += 1
        await transport.publish(batch)

    async def get(self, transport):
        limit = self.random.choice([1, 2, 5, 50])
        skip = self.random.sample(TYPES, self.random.choice([0, 0, 1, 2]))
        max_bytes = self.random.choice([1, 500, PLENTY, PLENTY])
        began = trio.current_time()
        batch = await transport.get(limit, max_bytes, skip)
        assert len(batch) <= limit
        assert sum(delivery.size for delivery in batch[:-1]) < max_bytes + 100
        if not batch:
            assert not self.could_run(skip, began)

        for key in {delivery.key for delivery in batch} - {None}:
            run, line = [int(d.body) for d in batch if d.key == key], self.line(key)
            assert run == line[: len(run)]
            assert not any(self.unsettled[number].holder for number in line)
        for delivery in batch:
            message = self.unsettled[int(delivery.body)]
            assert (message.holder, message.key) == (None, delivery.key)
            assert message.type not in skip
            state = (delivery.attempts, delivery.crashes, delivery.suspect)
            assert state == (message.attempts, message.crashes, message.suspect)
            assert trio.current_time() + delivery.delay >= message.due
            assert message.message_id in (None, delivery.message_id)
            message.holder, message.message_id = transport, delivery.message_id
            self.held[transport][int(delivery.body)] = delivery

    def could_run(self, skip, now):
        """A dead holder's messages are left out, since they may take a moment to come back."""
        return [
            number
            for number, each in self.unsettled.items()
            if not (each.holder or each.suspect or each.type in skip or each.due > now - 1)
            and (each.key is None or self.line(each.key)[0] == number)
        ]

    def choose(self, transport, *, from_the_back=False):
        """Some of what it holds. A worker finishes a key from the front, and returns its back."""
        chosen, ended = {}, set()
        for number in sorted(
            self.held[transport], key=list(self.unsettled).index, reverse=from_the_back
        ):
            key = self.unsettled[number].key
            if key in ended or self.random.random() < 0.3:
                ended |= {key} - {None}
            else:
                chosen[number] = self.held[transport].pop(number)
        return chosen

    async def ack(self, transport):
        chosen = self.choose(transport)
        assert not await transport.ack(list(chosen.values()))
        for number in chosen:
            del self.unsettled[number]

    async def park(self, transport):
        chosen = self.choose(transport)
        assert not await transport.reject([Failure(d, "no") for d in chosen.values()])
        self.parked |= {number: self.unsettled.pop(number) for number in chosen}

    async def requeue(self, transport):
        failed = await transport.list_failed()
        assert await transport.requeue_failed(None) == len(self.parked)
        for each in failed:
            old = self.parked.pop(int(each.body))
            self.unsettled[int(each.body)] = Message(old.key, each.type, message_id=old.message_id)

    def change(self, number, delivery):
        message = self.unsettled[number]
        message.attempts = delivery.attempts = self.random.randrange(3)
        message.crashes = delivery.crashes = self.random.randrange(2)
        delivery.delay = self.random.choice([0, 0.01, 0.04])
        message.due = trio.current_time() + delivery.delay if delivery.delay else 0
        return message

    async def hand_back(self, transport):
        chosen = self.choose(transport, from_the_back=True)
        for number, delivery in chosen.items():
            message = self.change(number, delivery)
            message.holder = None
            message.suspect = delivery.suspect = False
            message.type = delivery.type_name = self.random.choice(TYPES)
        how = self.random.choice([transport.release, transport.defer])
        assert not await how(list(chosen.values()))

    async def record(self, transport):
        held = self.held[transport]
        await transport.record_attempts({d: self.change(n, d).attempts for n, d in held.items()})
        assert not await transport.renew(list(held.values()))

    async def freeze(self, transport):
        if isinstance(self.broker, Memory):
            for entry in list(self.broker.broker.leased.values()):
                if entry.holder.receipt is transport.receipt:
                    entry.suspect = True
                    self.broker.broker.hand_back(entry)
        else:
            await self.broker.lose_leases(transport)
        stale, self.held[transport] = self.held[transport], {}
        for number in stale:
            self.unsettled[number].holder, self.unsettled[number].suspect = None, True
        late = self.random.choice([transport.ack, transport.defer, transport.renew])
        assert list(await late(list(stale.values()))) == list(stale.values())

    async def purge(self, transport):
        type = self.random.choice([*TYPES, None])
        doomed = [
            n for n, each in self.unsettled.items() if not each.holder and type in (None, each.type)
        ]
        if any(self.unsettled[number].suspect for number in doomed):
            return  # they may still count as in flight
        assert await transport.purge(type) == len(doomed)
        for number in doomed:
            del self.unsettled[number]

    async def look(self, transport):
        counts = await transport.statistics_by_type()
        queued = {type: c.ready + c.delayed + c.in_flight for type, c in counts.items()}
        assert Counter(queued) == Counter(each.type for each in self.unsettled.values())
        for each in await transport.peek(limit=1000):
            assert each.type == self.unsettled[int(each.body)].type

    async def run(self, transports):
        self.held = {transport: {} for transport in transports}
        steps = {
            self.send: 3, self.get: 10, self.ack: 4, self.hand_back: 4, self.record: 1,
            self.park: 1, self.requeue: 1, self.freeze: 1, self.purge: 0.5, self.look: 0.5,
        }  # fmt: skip
        for step in self.random.choices(list(steps), list(steps.values()), k=300):
            await step(self.random.choice(transports))
        await self.requeue(transports[0])
        with trio.fail_after(30):
            while self.unsettled:
                await self.random.choice([self.get, self.ack])(self.random.choice(transports))
        await assert_counts(transports[0])


@pytest.mark.parametrize("seed", range(2))
async def test_the_memory_broker_keeps_these_promises(seed):
    broker = Memory(None)
    async with broker.open() as a, broker.open() as b, broker.open() as c:
        await History(broker, seed).run([a, b, c])


@pytest.mark.parametrize("seed", range(6))
async def test_redis_keeps_them_too_and_leaves_nothing_behind(redis_server, seed):
    broker = Redis(redis_server)
    options = {"stream_max_entries": 100_000} if seed % 3 == 2 else {}  # retries then move
    async with broker.open(**options) as a, broker.open(**options) as b, broker.open() as c:
        await History(broker, seed).run([a, b, c])
    assert broker.leftovers() == []
