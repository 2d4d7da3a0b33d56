"""The tables: creating them, finding them, and the permissions that they need."""

import re
from pathlib import Path

import pytest
import trio

from nexus_trio import ConfigurationError, Failure, TransportError, open_transport
from nexus_trio.transports.postgresql.schema import script
from tests.support.brokers import PLENTY, SERIALIZER, Note, assert_counts, notes, numbers, take
from tests.support.processes import Project

PAGE = Path(__file__).parents[3] / "docs" / "postgresql.md"


async def use_everything(transport):
    await transport.send_many(notes(40), key=lambda note: note.number)
    first, second, third, *rest = await take(transport, 40)
    await transport.renew([first])
    await transport.record_attempts({first: 1})
    await transport.release([first])
    await transport.defer([second])
    await transport.reject([Failure(third, "no")])
    await transport.ack(rest)
    assert await transport.requeue_failed(None) == 1
    assert sorted(numbers(await take(transport, 3))) == [0, 1, 2]
    await assert_counts(transport, in_flight=3)


async def test_many_workers_may_create_the_tables_at_once(broker):
    async def start(number):
        async with broker.open() as transport:
            await transport.send(Note(number))

    async with trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(start, number)
    assert broker.sql("SELECT count(*) FROM nexus_messages") == [(8,)]
    assert broker.sql("SELECT version FROM nexus_schema") == [(1,)]


async def test_without_the_option_the_search_path_says_where_they_are(broker):
    broker.server.sql(f"CREATE SCHEMA {broker.schema}; CREATE SCHEMA {broker.schema}_first")
    for path in broker.schema, f"{broker.schema}_first,{broker.schema}":
        dsn = f"{broker.server.url}?options=-csearch_path%3D{path}"
        async with open_transport(dsn, SERIALIZER) as transport:
            await transport.send(Note(1))
    assert broker.sql("SELECT count(*) FROM nexus_messages") == [(2,)]


@pytest.mark.parametrize("named", [True, False])
async def test_the_printed_schema_serves_a_worker_that_may_not_set_up(broker, tmp_path, named):
    with pytest.raises(TransportError, match=r"auto_setup is off.*nexus-trio schema"):
        async with broker.open(auto_setup=False):
            pass
    nowhere = f"postgresql://127.0.0.1:1/db?{f'schema={broker.schema}&' * named}queue="
    endpoints = {"a": f"{nowhere}a", "b": f"{nowhere}b", "c": "memory://"}
    with Project(tmp_path) as project:
        project.write("app.py", f"from nexus_trio import Worker\nworker = Worker({endpoints})")
        printed = project.run("schema", "app:worker").stdout
        refused = project.run("schema", "app:worker", "--transport", "c", code=2)
    assert "only PostgreSQL" in refused.stderr
    if not named:
        broker.server.sql(f"CREATE SCHEMA {broker.schema}")
    (broker.server if named else broker).sql(printed)
    async with broker.open(auto_setup=False) as transport:
        await use_everything(transport)


async def test_tables_of_a_newer_version_are_refused(broker, transport):
    broker.sql("UPDATE nexus_schema SET version = 2")
    with pytest.raises(ConfigurationError, match=r"version 2.*upgrade nexus-trio"):
        async with broker.open():
            pass


async def test_a_database_that_cannot_hold_all_text_is_refused(broker):
    broker.server.sql(f"CREATE DATABASE {broker.schema} ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(ConfigurationError, match="must be UTF8, not LATIN1"):
        async with broker.open(dbname=broker.schema):
            pass


async def test_deleted_tables_are_made_again(broker, transport):
    await transport.send_many(notes(5))
    stale = await take(transport, 5)
    broker.server.sql(f"DROP SCHEMA {broker.schema} CASCADE")
    with pytest.raises(TransportError, match="does not exist"):
        await transport.get(1, PLENTY)
    assert not await transport.get(1, PLENTY)
    await transport.send(Note(7))
    assert numbers(await take(transport, 1)) == [7]
    assert await transport.ack(stale) == stale


async def test_the_servers_defaults_do_not_matter(broker):
    odd = [
        "default_transaction_isolation=serializable", "DateStyle=SQL,DMY", "TimeZone=Asia/Kolkata",
        "bytea_output=escape", "extra_float_digits=-10", "search_path=",
        "standard_conforming_strings=off",
    ]  # fmt: skip
    async with broker.open(options=" ".join(f"-c{each}" for each in odd)) as transport:
        await use_everything(transport)
        poll = transport.session.consumer.fetcher.link.poll
        query = "SELECT current_setting('transaction_isolation'), %s, %s"
        assert await transport._call(poll, query, ["\\'", None]) == ["read committed", "\\'", None]


async def test_the_queues_of_one_schema_are_apart(broker, transport):
    async with broker.open(queue="other") as other:
        await other.send_many(notes(2), key="a")
        await other.reject([Failure((await take(other, 2))[0], "no")])
        await transport.send(Note(7), key="a")
        assert numbers(await take(transport, 1)) == [7]
        assert await transport.remove_failed(None) == 0
        await assert_counts(transport, in_flight=1)
        await assert_counts(other, in_flight=1, failed=1)


# Permissions


def grants(column):
    """What the page's table gives to that kind of client."""
    rows = [line.split("|")[1:-1] for line in PAGE.read_text().splitlines() if line[:1] == "|"]
    at = next([cell.strip() for cell in row] for row in rows if " A sender " in row).index(column)
    return [
        (privilege, name[1])
        for row in rows
        if len(row) == 6 and (name := re.fullmatch(r" `(nexus_\w+)` ", row[0]))
        for privilege in re.findall("[A-Z]{5,}", row[at])
    ]


@pytest.fixture
def role(broker):
    name = broker.schema
    broker.sql(script(name))
    broker.sql(f"CREATE ROLE {name} LOGIN PASSWORD 'a+b'; GRANT USAGE ON SCHEMA {name} TO {name}")
    return name


async def be_a_sender(broker, transport):
    await transport.send(Note(1), key="a")
    with broker.connect(user=broker.schema, password="a+b") as db:
        db.execute("SELECT nexus_send('default', 'Note', '{}')")


async def be_a_worker(broker, transport):
    await transport.prepare()
    async with broker.open() as sender:
        await sender.send_many(notes(40), key=lambda note: note.number)
    first, second, third, *rest = await take(transport, 40)
    await transport.renew([first])
    await transport.release([first])
    await transport.defer([second])
    await transport.reject([Failure(third, "no")])
    await transport.ack(rest)
    await assert_counts(transport, ready=2, failed=1)  # for its metrics


async def be_stats(broker, transport):
    await transport.statistics()
    assert (await transport.peek(), await transport.statistics_by_type()) == ([], {})
    assert (await transport.oldest_age(), bool(await transport.paused())) == (0, False)


async def be_purge(broker, transport):
    await transport.purge()
    async with broker.open() as worker:
        await worker.send_many(notes(2), key=lambda _: "a")
        await worker.release(await take(worker, 1))
    assert await transport.purge() == 2


async def be_failed(broker, transport):
    await transport.list_failed()
    async with broker.open() as worker:
        await worker.send(Note(1))
        await worker.reject([Failure(each, "no") for each in await take(worker, 1)])
    assert await transport.requeue_failed(None) == 1


@pytest.mark.parametrize(
    ("column", "act"),
    [
        ("A sender", be_a_sender),
        ("A worker", be_a_worker),
        ("`stats`", be_stats),
        ("`purge`", be_purge),
        ("`failed`", be_failed),
    ],
)
async def test_the_pages_permissions_are_enough_and_each_missing_one_is_named(
    broker, role, column, act
):
    async def attempt():
        dsn = f"{broker.dsn}&user={role}&password=a+b"
        async with open_transport(dsn, SERIALIZER) as transport:
            await act(broker, transport)

    needed = grants(column)
    assert len(needed) >= 3
    broker.sql("; ".join(f"GRANT {privilege} ON {name} TO {role}" for privilege, name in needed))
    for privilege, name in needed:
        broker.sql(f"REVOKE {privilege} ON {name} FROM {role}")
        with pytest.raises(TransportError, match=f"{privilege} on {name}"):
            await attempt()
        assert broker.sql("SELECT count(*) FROM nexus_messages") == [(0,)]
        broker.sql(f"GRANT {privilege} ON {name} TO {role}")
    await attempt()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("REVOKE USAGE ON SCHEMA {0} FROM {0}", "USAGE on the schema"),
        ("REVOKE EXECUTE ON FUNCTION nexus_ack FROM PUBLIC", "EXECUTE on the functions"),
        ("DROP SCHEMA {0} CASCADE", "may not create them.*nexus-trio schema"),
        ("DROP SCHEMA {0} CASCADE; CREATE SCHEMA {0}", "may not create them"),
    ],
)
async def test_what_every_client_needs_is_named_too(broker, role, change, words):
    broker.sql(f"GRANT SELECT ON nexus_schema TO {role}; {change.format(role)}")
    with pytest.raises(TransportError, match=words):
        async with broker.open(user=role, password="a+b") as transport:
            await transport.prepare()


async def test_a_script_that_was_run_in_a_roles_own_schema_serves_other_roles(broker, role):
    broker.sql(f"DROP SCHEMA {role} CASCADE; CREATE SCHEMA {role} AUTHORIZATION {role}")
    with broker.server.connect(user=role, password="a+b") as db:
        db.execute(script(None))
        assert db.execute("SHOW search_path").fetchone() == ('"$user", public',)
    async with broker.open(auto_setup=False) as transport:
        await use_everything(transport)


async def test_a_role_that_owns_only_its_schema_can_set_up(broker, role):
    broker.sql(f"DROP SCHEMA {role} CASCADE; CREATE SCHEMA {role} AUTHORIZATION {role}")
    async with broker.open(user=role, password="a+b") as transport:
        await use_everything(transport)
