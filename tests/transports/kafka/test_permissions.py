"""The ACLs that docs/kafka.md lists are enough, and each one is missed by name."""

import re
from pathlib import Path

import pytest
import trio
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from nexus_trio import ConfigurationError, Failure, TransportError
from tests.support.brokers import PATIENCE, Note, assert_counts, notes, numbers, take
from tests.support.kafka_server import GUEST, GUEST_PASSWORD

PAGE = (Path(__file__).parents[3] / "docs" / "kafka.md").read_text()


def listed(who):
    """Pairs of a resource and an operation, from that row of the page's table."""
    [row] = re.findall(rf"^\| {re.escape(who)} \|(.*)\|$", PAGE, re.MULTILINE)
    cells = zip(["topic", "group", "failed_topic"], row.split("|"), strict=True)
    return [(resource, name) for resource, cell in cells for name in re.findall(r"`(\w+)`", cell)]


SENDER, WORKER = listed("A sender"), listed("A worker")
CREATOR = listed("A worker, if the failed topic is missing")
READER = listed("`stats` and `failed show`")
OPERATOR = READER + listed("`failed retry` and `failed remove`, also")
PEEKER = listed("`peek`, `stats --by-type` and the oldest age")
PURGER = listed("`purge`")


@pytest.fixture
def topic(topic):
    topic.create()
    return topic


def allow(topic, permissions):
    """From here on, `topic` logs in as a user who has these."""
    bindings = [
        AclBinding(
            ResourceType.GROUP if resource == "group" else ResourceType.TOPIC,
            getattr(topic, resource), ResourcePatternType.LITERAL, f"User:{GUEST}", "*",
            AclOperation[re.sub("(?<=.)(?=[A-Z])", "_", name).upper()], AclPermissionType.ALLOW,
        )
        for resource, name in set(permissions)
    ]  # fmt: skip
    if bindings:
        topic.admin("create_acls", bindings)
        topic.create(f"{topic.topic}-after-{len(bindings)}")  # so the broker has the ACLs too
    topic.dsn = (
        f"kafka://{topic.server.login_address}/{topic.topic}?group={topic.group}"
        f"&security_protocol=SASL_PLAINTEXT&sasl_plain_username={GUEST}"
        f"&sasl_plain_password={GUEST_PASSWORD}"
    )


def as_administrator(topic):
    other = type(topic)(topic.server)
    vars(other).update(vars(topic))
    return other


def naming(topic, resource, name):
    return rf"{name}\b.* on the {resource.removeprefix('failed_')} {getattr(topic, resource)}[;,]"


@pytest.mark.usefixtures("with_and_without_ids")
async def test_a_worker_lives_its_whole_life_with_exactly_its_permissions(topic):
    administrator, seen = as_administrator(topic), []
    await administrator.send(notes(2))
    allow(topic, WORKER + CREATOR)

    def fail_twice(number):
        seen.append(number)
        if number == 0 and seen.count(0) < 3:
            raise ValueError("not yet")

    async with administrator.open() as operator:
        async with topic.working(fail_twice):
            await assert_counts(operator, failed=1)
        await operator.requeue_failed(None)
        async with topic.working(fail_twice), topic.open() as own:
            await assert_counts(own)
    assert sorted(seen) == [0, 0, 0, 1]


async def test_a_worker_needs_less_once_the_failed_topic_is_there(topic):
    async with topic.open() as administrator:
        await administrator.prepare()
        await administrator.send(Note(1))
    allow(topic, WORKER)
    async with topic.open() as worker:
        await worker.reject([Failure(*await take(worker, 1), "no")])
        await assert_counts(worker, failed=1)


@pytest.mark.parametrize("lacking", WORKER + CREATOR, ids="-".join)
async def test_a_permission_that_a_worker_lacks_is_named_at_the_start(topic, lacking):
    allow(topic, [each for each in WORKER + CREATOR if each != lacking])
    async with topic.open() as transport:
        with pytest.raises(ConfigurationError, match=naming(topic, *lacking)):
            await transport.prepare()


async def test_a_compacted_failed_topic_is_not_taken_on_trust(topic):
    topic.create(topic.failed_topic, cleanup_policy="compact")
    allow(topic, [each for each in WORKER if each != ("failed_topic", "DescribeConfigs")])
    async with topic.open(sasl_plain_password=GUEST_PASSWORD) as transport:
        with pytest.raises(ConfigurationError, match="DescribeConfigs"):
            await transport.prepare()


async def test_a_sender_is_told_what_it_lacks_and_needs_no_more(topic):
    administrator = as_administrator(topic)
    allow(topic, [])
    async with topic.open() as sender:
        with pytest.raises(TransportError, match=naming(topic, *SENDER[0])):
            await sender.send(Note(1))
        allow(administrator, SENDER)
        await sender.send(Note(2))
    assert [record.value() for record in topic.read(1)] == [b'{"number":2,"text":""}']


@pytest.mark.parametrize("lacking", [None, *OPERATOR], ids=str)
async def test_an_operator_is_told_what_it_lacks_and_needs_no_more(topic, lacking, caplog):
    async with topic.open() as worker:
        await worker.send_many(notes(2))
        await worker.reject([Failure(delivery, "no") for delivery in await take(worker, 2)])
    allow(topic, [each for each in OPERATOR if each != lacking])
    said = ""
    try:
        with trio.fail_after(PATIENCE):
            async with topic.open() as operator:
                assert (await operator.statistics()).failed == 2
                assert numbers(await operator.list_failed()) == [0, 1]
                assert await operator.remove_failed(["0-0"]) == 1
                assert await operator.requeue_failed(None) == 1
    except TransportError as error:
        said = str(error)
    if lacking is None:
        assert (said, topic.watermarks(topic.failed_topic)) == ("", (3, 4))
    else:
        assert re.search(naming(topic, *lacking), said + caplog.text)


@pytest.mark.usefixtures("with_and_without_ids")
async def test_looking_and_purging_name_what_they_lack_and_need_no_more(topic):
    administrator = as_administrator(topic)
    async with topic.open() as worker:
        await worker.send_many(notes(2))
        await worker.reject([Failure(*await take(worker, 1), "no")])
    async with topic.open() as operator:
        await operator.requeue_failed(None)
    allow(topic, READER)
    async with topic.open() as operator:
        assert (await operator.statistics()).ready == 2
        assert await operator.oldest_age() is None
        with pytest.raises(TransportError, match=naming(topic, "topic", "Read")):
            await operator.peek()
    allow(administrator, READER + PEEKER)
    async with topic.open() as operator:
        assert len(await operator.peek()) == 2
        assert await operator.oldest_age() > 0
        assert (await operator.statistics_by_type())["Note"].ready == 2
        with pytest.raises(TransportError, match=naming(topic, "group", "Read")):
            await operator.purge()
        allow(as_administrator(administrator), READER + PEEKER + PURGER)
        assert await operator.purge() == 2
