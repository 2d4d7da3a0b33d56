"""Outboxes: what arrives, in which order, and what happens while the broker is away."""

import gzip

import pytest
import trio
from opentelemetry import trace

from nexus_trio import (
    ConfigurationError,
    Endpoint,
    HealthState,
    Outgoing,
    Tombstone,
    TransportError,
    Worker,
)
from tests.support.brokers import (
    BROKERS,
    PLENTY,
    Note,
    Postgresql,
    Sqlite,
    first_batch,
    notes,
    numbers,
)
from tests.support.messages import Order
from tests.support.telemetry import Recording
from tests.support.workers import drain, left, parked, send, started


async def take_and_ack(transport, count):
    taken = []
    while len(taken) < count:
        taken += (batch := await first_batch(transport, count, PLENTY))
        await transport.ack(batch)
    return taken


def forwarding(outbox, target):
    return Worker({"outbox": Endpoint(outbox, forward_to="default"), "default": target})


@pytest.mark.parametrize("source", [Sqlite, Postgresql])
@pytest.mark.parametrize("kind", BROKERS, ids=lambda kind: kind.__name__.lower())
async def test_what_arrives_is_what_a_direct_send_would_have_given(
    request, tmp_path, monkeypatch, source, kind
):
    (tmp_path / "outbox").mkdir()
    place = tmp_path / "outbox" if source is Sqlite else request.getfixturevalue(source.fixture)
    broker, recording = kind(request.getfixturevalue(kind.fixture)), Recording()
    worker = forwarding(source(place).dsn, Endpoint(broker.dsn, options=broker.options()))
    packed = Outgoing(gzip.compress(b"{}"), {"type": "Unknown", "Content-Type": "a/b"}, b"\xff")

    async with broker.open() as target:
        for to in "default", "outbox":
            async with worker.connect(to) as transport:
                ids = await transport.send_many(notes(3), key="a", headers={"x-tenant": "é"})
                ids += await transport.publish([packed])
                ids.append(await transport.send(Tombstone("gone")))
        provider = recording.providers["tracer_provider"]
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        await drain(worker, poll_interval=0.01)
        found = await take_and_ack(target, 10)

    def looks(each):
        return repr((each.body, each.key, sorted(each.headers.items())))

    direct = [each for each in found if each.message_id not in ids]
    forwarded = [each for each in found if each.message_id in ids]
    assert sorted(map(looks, forwarded)) == sorted(map(looks, direct))
    assert numbers(each for each in forwarded if each.key == b"a") == [0, 1, 2]
    assert await left(worker, "outbox") == {}


class Digits:
    def encode(self, message):
        return str(message.id).encode(), {}

    def decode(self, body, headers):
        return Order(int(body))


async def test_it_writes_as_its_target_does_and_is_forwarded_whatever_is_named(autojump_clock):
    worker, seen = forwarding("memory://", Endpoint("memory://", serializer=Digits())), []

    @worker.handler
    async def ship(order: Order):
        seen.append((order, trio.current_time()))

    await send(worker, [Order(7)], to="outbox", delay=60)
    await drain(worker, names=["default"])
    assert seen == [(Order(7), 60)]


async def test_an_outage_parks_nothing_keeps_the_order_and_shows_in_health(autojump_clock, caplog):
    worker = forwarding("memory://", "memory://")

    async def refuse(batch):
        raise TransportError("it is away")

    async def hang(batch):
        await trio.sleep_forever()

    async with started(worker) as handle:
        target = handle.transports["default"]
        for target.forward in refuse, hang:
            await send(worker, notes(300), to="outbox", key=lambda note: note.number % 3)
            for _ in range(30):
                await trio.sleep(61)
                assert handle.health().state is HealthState.BROKER_AWAY
        del target.forward
        await trio.sleep(100)
        assert handle.health().state is HealthState.IDLE
        found = await take_and_ack(target, 600)
    for key in range(3):
        assert numbers(m for m in found if m.key == b"%d" % key) == [*range(key, 300, 3)] * 2
    assert await left(worker, "outbox") == {}
    assert "Could not forward to 'default': TransportError: it is away" in caplog.text


async def test_only_a_message_that_the_broker_refuses_is_parked(autojump_clock, caplog):
    worker = forwarding("memory://", "memory://?max_message_size=100")
    await send(worker, [*notes(5), Note(5, "x" * 100), *notes(5)], to="outbox")
    await drain(worker)
    [failed] = await parked(worker, "outbox")
    assert ("'default' refuses it" in failed.error, await left(worker)) == (True, {"ready": 10})


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Endpoint("redis://127.0.0.1:1/a", forward_to="b"), "on SQLite or PostgreSQL"),
        (lambda: Endpoint("memory://", forward_to="b", default=Order), "writes as its"),
        (lambda: Worker(Endpoint("memory://", forward_to="kafka")), "not 'kafka'"),
        (lambda: Worker(Endpoint("memory://", forward_to="default")), "that is no outbox"),
        (lambda: forwarding("sqlite:///a.db", "sqlite:///a.db"), "a queue of its own"),
        (lambda: forwarding("sqlite:///a.db?queue=default", "sqlite:///a.db"), "of its own"),
        (lambda: forwarding("postgres://h/a", "postgresql://h/a?sslmode=require"), "of its own"),
    ],
)
def test_a_wrong_outbox_is_refused(make, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        make()
