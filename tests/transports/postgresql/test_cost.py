"""How many pages the server reads for a round of work, which must not grow with the table."""

import pytest

from nexus_trio import Failure, Outgoing
from tests.conftest import running
from tests.support.brokers import PLENTY, Postgresql, take
from tests.support.postgresql_server import QuickPostgresqlServer

MANY = 10_000
SLOW, BUSY = (Outgoing(b"1", {"type": "Slow"}, key) for key in (None, b"busy"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def counting(folder):
        return QuickPostgresqlServer(
            folder, shared_preload_libraries="pg_stat_statements", autovacuum="off"
        )

    with running(counting, tmp_path_factory) as server:
        server.sql("CREATE EXTENSION pg_stat_statements")
        yield server


@pytest.fixture
def broker(server):
    return Postgresql(server)


def messages(count, keys=None):
    return [Outgoing(b"1", {"type": "Fast"}, keys and b"%d" % (n % keys)) for n in range(count)]


async def pages_for(broker, work):
    """The least of a few rounds, since the first still passes what has just died."""
    counts = []
    for _ in range(3):
        broker.server.sql("SELECT pg_stat_statements_reset()")
        await work()
        query = "SELECT sum(shared_blks_hit + shared_blks_read) FROM pg_stat_statements"
        counts += broker.server.sql(query)[0]
    return int(min(counts))


async def every_call(transport, keys, skip=()):
    await transport.publish(messages(10, keys))
    taken = await transport.get(10, PLENTY, skip)
    assert len(taken) == 10
    await transport.renew(taken)
    await transport.record_attempts({taken[0]: 1})
    await transport.release(taken)
    assert await transport.get(1, PLENTY, skip)
    await transport._call(transport.session.consumer.fetcher.stop)  # as for a batch fetched ahead
    await transport.defer(await transport.get(10, PLENTY, skip))
    while taken := await transport.get(10, 100, skip):
        await transport.reject([Failure(taken[0], "no")])
        await transport.ack(taken[1:])


@pytest.mark.parametrize("keys", [None, 5])
@pytest.mark.parametrize("delay", [0, 0.001])
async def test_the_dead_rows_that_a_long_transaction_keeps_are_not_read_again(
    broker, transport, keys, delay
):
    with broker.connect() as other:
        other.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        other.execute("SELECT nexus_send('default', 'Note', '{}')")
        before = await pages_for(broker, lambda: every_call(transport, keys))
        await transport.publish(messages(MANY, keys), delay=delay)
        for _ in range(MANY // 1000):
            await transport.ack(await take(transport, 1000))
        for _ in range(60):  # time for each key to get a floor
            await transport.publish(messages(5, keys))
            await transport.ack(await take(transport, 5))
        assert await pages_for(broker, lambda: every_call(transport, keys)) < 1.6 * before
    assert len(await transport.get(10, PLENTY)) == 1


@pytest.mark.parametrize("believed", ["nothing", "new", "drained", "one row", "full", "one key"])
async def test_backlogs_are_not_read_whatever_the_planner_believes(broker, transport, believed):
    async def work():
        for keys in None, 5:
            await every_call(transport, keys, {"Slow"})

    async def pass_by():
        for _ in range(5):
            assert not await transport.get(2000, PLENTY, {"Slow"})

    before = await pages_for(broker, work)
    if believed not in ("nothing", "new"):
        await transport.publish([BUSY if believed == "one key" else SLOW] * (MANY // 4))
        await pass_by()
    if believed in ("drained", "one row"):
        broker.sql("DELETE FROM nexus_messages WHERE id < (SELECT max(id) FROM nexus_messages)")
        broker.sql("DELETE FROM nexus_messages WHERE %s", believed == "drained")
    if believed == "new":
        broker.sql("TRUNCATE nexus_messages, nexus_floors")
    if believed != "nothing":
        broker.sql("VACUUM ANALYZE nexus_messages, nexus_floors, nexus_failed")
    await work()  # which makes the plans

    await transport.publish([SLOW] * (MANY // 2))
    await transport.publish(messages(MANY // 2), delay=3600)
    await transport.publish([BUSY] * (MANY // 4))
    async with broker.open(queue="another") as other:
        await other.publish(messages(MANY // 2))
    await pass_by()
    assert await pages_for(broker, work) < 2 * before


async def test_more_fetches_add_no_entries_to_pg_stat_statements(broker, transport):
    counts = []
    for _ in range(4):
        await transport.publish(messages(2))
        await transport.ack(await take(transport, 2))
        counts += broker.server.sql("SELECT count(*) FROM pg_stat_statements")
    assert counts[-1] == counts[-2]
