"""The brokers that the contract suite runs on. To add one, subclass `Broker` and list it."""

import abc
import sqlite3
import uuid
from contextlib import closing
from urllib.parse import quote

import attrs
import pytest
import trio
from aiokafka.protocol.group import LeaveGroupRequest

from nexus_trio import JsonSerializer, MemoryBroker, TransportStatistics, open_transport

PLENTY = 2**30
PATIENCE = 60


@attrs.frozen
class Note:
    number: int
    text: str = ""


SERIALIZER = JsonSerializer(Note)


class Broker(abc.ABC):
    """One fresh, empty queue."""

    #: The fixture that it is made from.
    fixture = "tmp_path"
    virtual_time = False
    has_delays = True
    orders_keys_across_workers = True
    counts_in_flight = True
    #: A lease runs out after the option `redeliver_timeout`.
    has_timed_leases = True
    #: Two open transports both get messages, without one waiting for the other to close.
    shares_work = True
    #: A retry can wait in the broker.
    defers = True
    skips_types = True
    max_fetch = 1000
    #: It has `statistics_by_type`, and `peek` in every state.
    can_be_inspected = True
    purges_by_type = True
    #: What health names when too many messages wait in a worker.
    first_cap = "max_in_flight"

    dsn: str

    def options(self):
        return {}

    def open(self, **options):
        return open_transport(self.dsn, SERIALIZER, options={**self.options(), **options})

    def dsn_with_lease(self, seconds):
        """For worker processes, whose death is then noticed after about that long."""
        return f"{self.dsn}?redeliver_timeout={seconds}"

    @abc.abstractmethod
    async def lose_leases(self, transport):
        """Let the broker take back all that `transport` holds, without telling it."""

    async def die(self, transport):
        """As if the process of `transport` were killed: its closing hands nothing back."""
        await self.lose_leases(transport)
        async with self.open() as other:
            await other.get(1, 1)  # the broker notices; closing hands this one back as it was


class Memory(Broker):
    virtual_time = True
    dsn = "memory://"

    def __init__(self, folder):
        self.broker = MemoryBroker()

    def options(self):
        return {"broker": self.broker}

    async def lose_leases(self, transport):
        await trio.sleep(transport.lease)


class Sqlite(Broker):
    def __init__(self, folder):
        self.path = folder / "queue.db"
        self.dsn = f"sqlite:///{quote(str(self.path))}"

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.path, isolation_level=None, timeout=PATIENCE)) as db:
            return db.execute(statement, values).fetchall()

    async def lose_leases(self, transport):
        self.sql("UPDATE nexus_messages SET deadline = 0 WHERE state = 4")


class Postgresql(Broker):
    """Its tables are in a schema of their own."""

    fixture = "postgresql"
    max_fetch = 2000

    def __init__(self, server):
        self.server, self.schema = server, f"s{uuid.uuid4().hex[:12]}"
        self.dsn = f"{server.url}?schema={self.schema}"

    def dsn_with_lease(self, seconds):
        return f"{self.dsn}&redeliver_timeout={seconds}"

    def connect(self, **options):
        """A connection of the user's own, which finds the tables by their plain names."""
        return self.server.connect(options=f"-c search_path={self.schema}", **options)

    def sql(self, statement, *values):
        with self.connect(autocommit=True) as db:
            cursor = db.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    async def lose_leases(self, transport):
        self.sql("UPDATE nexus_messages SET due = clock_timestamp() WHERE state = 'leased'")


class Kafka(Broker):
    """A topic of one partition, which has one reader at a time."""

    fixture = "kafka"
    has_delays = False
    counts_in_flight = False  # the broker knows only what is committed
    has_timed_leases = False
    shares_work = False
    defers = False
    first_cap = "commit metadata"
    can_be_inspected = purges_by_type = False
    skips_types = False

    def __init__(self, server):
        self.server = server
        self.topic = f"t{uuid.uuid4().hex[:12]}"
        self.group = f"g{self.topic}"
        self.failed_topic = f"{self.topic}.{self.group}.failed"
        self.dsn = f"kafka://{server.address}/{self.topic}?group={self.group}"

    def options(self):
        return {"heartbeat_interval_ms": 50, "fetch_max_wait_ms": 10, "retry_backoff_ms": 20}

    def dsn_with_lease(self, seconds):
        return f"{self.dsn}&session_timeout_ms={int(seconds * 1500)}&heartbeat_interval_ms=100"

    async def lose_leases(self, transport):
        """What a session timeout does, without the wait."""

        async def evict():
            coordinator = transport.session._member._consumer._coordinator
            await transport.session._member.assignment.commit()
            await coordinator._stop_heartbeat_task()
            await coordinator._send_req(LeaveGroupRequest(self.group, coordinator.member_id))

        await transport._call(evict)

    async def die(self, transport):
        await self.lose_leases(transport)


class Redis(Broker):
    fixture = "redis_server"

    def __init__(self, server):
        self.server, self.call = server, server.call
        self.stream, self.group = f"s{uuid.uuid4().hex[:12]}", "workers"
        self.dsn = f"redis://{server.address}/{self.stream}/{self.group}"

    def key(self, part):
        return f"{self.stream}__{part}__{self.group}"

    def streams(self):
        return [key for key in (self.stream, self.key("requeued")) if self.call("EXISTS", key)]

    def pending(self):
        return self.call("XPENDING", self.stream, self.group, "-", "+", 100_000)

    def leftovers(self):
        """All that is stored for the group, except empty streams and the failed stream."""
        keys = {key.decode() for key in self.call("KEYS", f"{self.stream}__*__{self.group}")}
        streams = self.streams()
        found = sorted(keys - set(streams))
        for stream in streams:
            found += self.call("XRANGE", stream, "-", "+")
            found += self.call("XINFO", "CONSUMERS", stream, self.group)
        return found

    async def lose_leases(self, transport):
        """All that it holds goes to a worker that died long ago."""
        name, dead = transport.session.name, "dead:v2:nexus-trio:lease=0"
        for stream in self.streams():
            if pending := self.call("XPENDING", stream, self.group, "-", "+", 100_000, name):
                ids = [entry[0] for entry in pending]
                self.call("XCLAIM", stream, self.group, dead, 0, *ids, "JUSTID", "TIME", 1)


class Rabbit(Broker):
    fixture = "rabbitmq"
    orders_keys_across_workers = False
    skips_types = False
    has_timed_leases = False  # its lease follows from the heartbeat
    can_be_inspected = purges_by_type = False
    vhost = "%2f"

    def __init__(self, server):
        self.server = server
        self.queue = f"q{uuid.uuid4().hex[:12]}"
        self.url = f"amqp://guest:guest@{server.address}/{self.vhost}"
        self.dsn = f"{self.url}/{self.queue}"

    def dsn_with_lease(self, seconds):
        return f"{self.dsn}?heartbeat={int(seconds) + 1}"

    async def lose_leases(self, transport):
        await transport._call(transport.session.consumer.connection.close)

    async def die(self, transport):
        await self.lose_leases(transport)


class QuorumRabbit(Rabbit):
    """In a vhost whose default queue type is quorum."""

    vhost = "quorum"

    def __init__(self, server):
        server.add_quorum_vhost(self.vhost)
        super().__init__(server)


BROKERS = [Memory, Sqlite, Postgresql, Kafka, Redis, Rabbit, QuorumRabbit]


def needs(broker, *abilities):
    for ability in abilities:
        if not getattr(broker, ability):
            pytest.skip(f"{ability} is false for this broker")


async def take(transport, count):
    """Lease exactly `count` messages, however many fetches that needs."""
    taken = []
    with trio.fail_after(PATIENCE):
        while len(taken) < count:
            if batch := await transport.get(count - len(taken), PLENTY):
                taken += batch
            else:
                await transport.wait(0.01)
    return taken


async def first_batch(transport, limit, max_bytes):
    with trio.fail_after(PATIENCE):
        while not (batch := await transport.get(limit, max_bytes)):
            await transport.wait(0.01)
    return batch


async def assert_nothing_comes(transport):
    for _ in range(3):
        assert not await transport.get(10, PLENTY)
        with trio.move_on_after(0.01):
            await transport.wait(0.01)


async def assert_counts(transport, ready=0, delayed=0, in_flight=0, failed=0):
    """A broker's counts may lag, so they are given time."""
    expected = TransportStatistics(ready, delayed, in_flight, failed)
    found = None
    # Only Kafka's wait may include joining a group. A longer one could hide a lease that ran out.
    with trio.move_on_after(60 if transport.attributes["messaging.system"] == "kafka" else 10):
        while (found := await transport.statistics()) != expected:
            await trio.sleep(0.01)
    assert found == expected


def numbers(messages):
    return [SERIALIZER.decode(m.body, m.headers).number for m in messages]


def notes(count):
    return [Note(number) for number in range(count)]
