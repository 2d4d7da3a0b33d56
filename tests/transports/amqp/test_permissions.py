"""The permissions that docs/rabbitmq.md lists: they are enough, and each is checked at start."""

import re

import pytest
import trio

from nexus_trio import LifecycleThresholds, RetryPolicy, TransportError, Worker, open_transport
from tests.support.brokers import PATIENCE, SERIALIZER, Note, assert_counts
from tests.support.workers import drain, left, send
from tests.transports.amqp.helpers import ON_BOTH

SETUP = [("configure", "X"), ("read", "X"), ("configure", "Q"), ("write", "Q")]
WORKER = [
    ("read", "Q"),
    ("configure", "Q.failed"),
    ("configure", "Q.held.*"),
    ("read", "Q.held.*"),
    ("write", "amq.default"),
]
SENDER = [("write", "X")]
DELAYS = [(kind, "delay_X_*") for kind in ("configure", "write", "read")]
FAILED = [("read", "Q.failed"), ("write", "amq.default")]
PURGE = [("read", "Q"), ("read", "Q.held.*")]
COUNTING = [("read", name) for name in ("Q", "Q.failed", "Q.held.*", "delay_X_*")]


def allow(broker, role, grants):
    """The DSN of a new user with these, where X is the exchange and Q is the queue."""
    user, vhost = f"{broker.queue}{role}", broker.vhost.replace("%2f", "/")
    patterns = []
    for kind in "configure", "write", "read":
        names = (re.escape(named(broker, name)) for each, name in grants if each == kind)
        patterns.append(f"^({'|'.join(names)})$".replace(r"\*", ".*"))
    broker.server.call("rabbit_auth_backend_internal:add_user", user, "secret")
    broker.server.call("rabbit_auth_backend_internal:set_permissions", user, vhost, *patterns)
    url = broker.url.replace("guest:guest", f"{user}:secret")
    return f"{url}/{named(broker, 'X')}?queues[{broker.queue}]="


def named(broker, name):
    return name.replace("X", f"x{broker.queue}").replace("Q", broker.queue)


@ON_BOTH
async def test_a_whole_life_needs_no_more(broker):
    async with open_transport(allow(broker, "admin", SETUP + WORKER), SERIALIZER) as transport:
        await transport.prepare()
    roles = {"worker": WORKER, "sender": SENDER + DELAYS, "operator": FAILED, "monitor": COUNTING}
    worker, sender, operator, monitor = (
        Worker(f"{allow(broker, role, grants)}&auto_setup=no") for role, grants in roles.items()
    )
    handled, broken = [], True

    async def work(note: Note):
        if broken and note.text:
            raise OSError("not yet")
        handled.append(note.number)

    for each in worker, sender, operator, monitor:
        each.handler(retry=RetryPolicy(max_retries=1, delay=1.6, jitter=0))(work)
    await send(sender, [Note(number) for number in range(20)])
    await send(sender, [Note(20, "fails")], delay=1)
    await send(sender, [Note(21, "fails")], key="a")
    with trio.fail_after(PATIENCE):
        await worker.run(thresholds=LifecycleThresholds(message_limit=5))
        await drain(worker)
        assert await left(monitor) == {"failed": 2}
        async with operator.connect() as transport:
            assert len(await transport.list_failed()) == 2
            assert await transport.requeue_failed(None) == 2
        broken = False
        await drain(worker)
    assert sorted(handled) == list(range(22))


@pytest.mark.parametrize("missing", SETUP + WORKER, ids=" ".join)
async def test_a_missing_one_is_named_before_any_message_is_taken(broker, other_client, missing):
    other_client("queue_declare", broker.queue, durable=True)
    other_client("basic_publish", b"{}", routing_key=broker.queue)
    dsn = allow(broker, "worker", [grant for grant in SETUP + WORKER if grant != missing])
    name = re.escape(named(broker, missing[1]).removesuffix("*"))
    async with open_transport(dsn, SERIALIZER) as transport:
        with pytest.raises(TransportError, match=f"access to (queue|exchange) '{name}") as caught:
            await transport.prepare()
    async with broker.open() as unrestricted:  # from 4.2.6 on, that user may be unable to count
        await assert_counts(unrestricted, ready=1)
    assert "secret" not in str(caught.value)
    assert not other_client("basic_get", broker.queue, no_ack=True).delivery.redelivered


@pytest.mark.parametrize("may_see_delays", [True, False])
async def test_a_count_has_the_delayed_messages_or_says_why_not(broker, caplog, may_see_delays):
    everything = SETUP + WORKER + SENDER + DELAYS
    async with open_transport(allow(broker, "admin", everything), SERIALIZER) as admin:
        await admin.prepare()
        await admin.send(Note(1), delay=600)
    dsn = allow(broker, "monitor", COUNTING if may_see_delays else COUNTING[:-1])
    is_hidden = not may_see_delays and broker.server.version >= (4, 2, 6)
    async with open_transport(f"{dsn}&auto_setup=no", SERIALIZER) as monitor:
        for _ in range(2):
            await assert_counts(monitor, delayed=0 if is_hidden else 1)
    assert caplog.text.count(f"permission to read delay_x{broker.queue}") == is_hidden


async def test_a_purge_names_what_it_lacks_and_needs_no_more(broker):
    async with open_transport(allow(broker, "admin", SETUP + WORKER + SENDER), SERIALIZER) as admin:
        await admin.prepare()
        await admin.send(Note(1))
    dsn = f"{allow(broker, 'reader', PURGE[:1])}&auto_setup=no"
    async with open_transport(dsn, SERIALIZER) as operator:
        with pytest.raises(TransportError, match=f"access to queue '{broker.queue}.held."):
            await operator.purge()
    dsn = f"{allow(broker, 'purger', PURGE)}&auto_setup=no"
    async with open_transport(dsn, SERIALIZER) as operator:
        assert await operator.purge() == 1
