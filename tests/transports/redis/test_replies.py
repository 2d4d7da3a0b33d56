"""`ask` on a stream that several groups read."""

import pytest

from nexus_trio import AskError, ConfigurationError, Outgoing, RetryPolicy, Worker, open_transport
from nexus_trio.messenger.replies import CORRELATION_HEADER, reply_reader
from tests.support.brokers import SERIALIZER, Note
from tests.support.workers import drain


async def answer(dsn):
    """The group `workers` parks the question, and any other replies with its name."""
    worker = Worker(dsn, retry=RetryPolicy(max_retries=0))

    @worker.handler
    async def name_the_group(note: Note):
        if dsn.endswith("/workers"):
            raise ValueError("not here")
        return dsn.rpartition("/")[2]

    await drain(worker)


async def ask(broker, group, in_turn):
    """Each group has had its say by the time that the asker first looks."""
    base = broker.dsn.removesuffix("/workers")
    for each in in_turn:
        broker.call("XGROUP", "CREATE", broker.stream, each, 0, "MKSTREAM")
    async with open_transport(f"{base}/{group}" if group else base, SERIALIZER) as transport:
        headers = {"type": "Note", CORRELATION_HEADER: "question"}
        await transport.publish([Outgoing(b'{"number": 1}', headers, message_id="question")])
        for each in in_turn:
            await answer(f"{base}/{each}")
        return reply_reader(str)(await transport.replies.wait("question", 10))


@pytest.mark.parametrize(
    "in_turn", [["prices", "workers", "audit"], ["audit", "workers", "prices"]]
)
async def test_the_reply_is_that_of_the_askers_group(broker, in_turn):
    assert await ask(broker, "prices", in_turn) == "prices"


async def test_another_groups_reply_does_not_hide_that_the_question_was_parked(broker):
    with pytest.raises(AskError, match="not here"):
        await ask(broker, "workers", ["workers", "prices"])


@pytest.mark.parametrize("in_turn", [["prices"], ["symfony", "prices"]])
async def test_an_asker_that_names_no_group_gets_the_only_one_or_the_default(broker, in_turn):
    assert await ask(broker, None, in_turn) == in_turn[0]


async def test_an_asker_must_choose_among_several_groups(broker):
    with pytest.raises(ConfigurationError, match="name the group"):
        await ask(broker, None, ["prices", "audit"])
