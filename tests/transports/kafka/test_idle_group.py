"""A group keeps its place for as long as it has no worker, unless an operator moves it."""

from pathlib import Path

import pytest
from confluent_kafka import OFFSET_INVALID

from tests.conftest import running
from tests.support.brokers import assert_counts, notes, numbers, take
from tests.support.kafka_server import KafkaServer
from tests.support.processes import wait_until
from tests.support.servers import Unavailable
from tests.transports.kafka.conftest import Topic

FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)


class AgingServer(KafkaServer):
    """It has the default `offsets.retention.minutes`, and looks for expired commits more often."""

    def __init__(self, folder):
        if FAKETIME is None:
            raise Unavailable("libfaketime is missing: apt-get install libfaketime")
        super().__init__(folder, changes={"offsets.retention.check.interval.ms": 200})
        self._clock = {}

    def environment(self):
        return self._clock

    def restart_a_year_later(self):
        self.stop()
        self._clock = {
            "LD_PRELOAD": str(FAKETIME),
            "FAKETIME": "+365d",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # or Java's timed waits return at once
        }
        self.start()


@pytest.fixture
def aging(tmp_path_factory):
    with running(AgingServer, tmp_path_factory) as server:
        yield server


async def test_a_group_that_had_no_worker_for_a_year_goes_on_where_it_was(aging):
    worked, purged, taken_over, foreign = topics = [Topic(aging) for _ in range(4)]
    for topic in topics:
        topic.create(retention_ms=-1)
        await topic.send(notes(4))
    async with worked.open() as worker:
        first, retried, third, _ = await take(worker, 4)
        retried.delay = 300
        await worker.record_attempts({retried: 2})
        await worker.ack([first, third])
    async with purged.open() as operator:
        await operator.purge()
    taken_over.commit_as_another_program(3)
    async with taken_over.open() as worker:
        await take(worker, 1)
    foreign.commit_as_another_program(3)

    aging.restart_a_year_later()
    wait_until(lambda: foreign.committed() == OFFSET_INVALID, "Kafka to forget a plain commit")

    assert [topic.committed() for topic in (worked, purged, taken_over)] == [1, 4, 3]
    async with worked.open() as worker:
        await assert_counts(worker, ready=2)
        taken = await take(worker, 2)
    assert numbers(taken) == [1, 3]
    assert [(each.attempts, each.delay > 100) for each in taken] == [(2, True), (0, False)]


@pytest.mark.parametrize(("how", "again"), [("delete", [0, 1, 2]), ("reset", [1, 2])])
async def test_an_operator_can_have_a_group_handle_its_messages_again(topic, how, again):
    async with topic.open() as worker:
        await worker.send_many(notes(3))
        await worker.ack(await take(worker, 3))
    if how == "delete":
        topic.admin("delete_consumer_groups", [topic.group])
    else:
        topic.commit_as_another_program(1)
    async with topic.open() as worker:
        assert numbers(await take(worker, len(again))) == again
