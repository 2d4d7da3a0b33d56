"""Where a producer's messages go, and how it meets a broker that is away."""

import asyncio
import gc
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import attrs
import pytest
import trio
from opentelemetry import trace

from nexus_trio import (
    AsyncProducer,
    ConfigurationError,
    Endpoint,
    HandlerContext,
    MessageError,
    Producer,
    TransportError,
    Worker,
)
from nexus_trio._bridge.postbox import Postbox
from nexus_trio.messenger import sends
from tests.support.brokers import Kafka, Note, Postgresql, Rabbit, Redis, Sqlite, numbers, take
from tests.support.messages import Order, Refund
from tests.support.processes import wait_until
from tests.support.servers import free_port
from tests.support.telemetry import Recording
from tests.support.workers import drain, left


@attrs.frozen
class Event:
    id: int


@attrs.frozen
class Webhook(Event):
    pass


def two_queues():
    hooks = Endpoint("memory://", types=[Event], consume=False)
    return Worker({"default": "memory://", "hooks": hooks})


async def test_a_message_goes_to_the_endpoint_that_has_its_type(autojump_clock):
    worker, seen = two_queues(), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        seen.append(ctx.envelope.message_id)
        await ctx.send(Webhook(order.id))

    ids = worker.producer().send_many([Order(1), Webhook(2), Order(3)])
    await worker.async_producer().send(Order(4), to="hooks")
    await drain(worker)
    assert (seen, await left(worker, "hooks")) == (ids[::2], {"ready": 4})


async def test_one_bad_message_keeps_all_from_being_sent():
    worker = two_queues()
    with pytest.raises(MessageError, match="Webhook"):
        worker.producer().send_many([Order(1), Webhook(object())])
    assert await left(worker) == {}


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Endpoint("memory://", types=Order), "a list of classes"),
        (lambda: Endpoint("memory://", types=["Order"]), "a list of classes"),
        (lambda: Producer(dict.fromkeys("ab", Endpoint("memory://", types=[Order]))), "of both"),
        (lambda: Producer(dict.fromkeys("ab", "memory://")).send(Order(1)), "name an endpoint"),
        (lambda: Producer("memory://", timeout=0), "timeout"),
        (lambda: Producer("redis://127.0.0.1:1/a?colour=red").send(Order(1)), "colour"),
    ],
)
def test_a_wrong_setting_is_named(make, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        make()


@pytest.mark.parametrize("kind", [Sqlite, Redis])
async def test_the_trace_is_carried_on(request, kind, monkeypatch):
    broker, recording = kind(request.getfixturevalue(kind.fixture)), Recording()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", recording.providers["tracer_provider"])
    with recording.tracer.start_as_current_span("view") as view, Producer(broker.dsn) as producer:
        producer.send(Note(0))
        producer.send(Note(1))
        async with AsyncProducer(broker.dsn) as async_producer:
            await async_producer.send(Note(2))
    sends = recording.spans("messenger.send")
    assert [each.parent.span_id for each in sends] == [view.context.span_id] * 3
    async with broker.open() as transport:
        parents = [each.headers["traceparent"].split("-")[2] for each in await take(transport, 3)]
    assert parents == [f"{each.context.span_id:016x}" for each in sends]


def test_a_producer_that_is_dropped_or_closed_leaves_no_thread(tmp_path):
    def threads():
        return [each for each in threading.enumerate() if each.name == "nexus-trio producer"]

    gc.collect()
    wait_until(lambda: not threads())
    producer = Producer(f"sqlite:///{tmp_path}/queue.db")
    assert not threads()
    producer.send(Refund(1))
    producer.close()
    wait_until(lambda: not threads())
    producer.send(Refund(2))
    assert threads()
    del producer
    wait_until(lambda: not threads())


def test_a_producer_that_cannot_start_says_why_and_tries_again(tmp_path, monkeypatch):
    def no_files(*_):
        raise OSError(24, "Too many open files")

    with Producer(f"sqlite:///{tmp_path}/queue.db") as producer:
        with monkeypatch.context() as patch:
            patch.setattr(trio, "run", no_files)
            with pytest.raises(TransportError, match="Too many open files"):
                producer.send(Refund(1))
        assert len(producer.send(Refund(2))) == 32


def test_ctrl_c_in_the_middle_of_a_post_stalls_no_later_one():
    interrupts, delivered = [KeyboardInterrupt], []

    def wake(deliver):
        if interrupts:
            raise interrupts.pop()
        deliver()

    postbox = Postbox(wake)
    with pytest.raises(KeyboardInterrupt):
        postbox.post(lambda: delivered.append(1))
    postbox.post(lambda: delivered.append(2))
    assert delivered == [1, 2]


EXITING = """
import atexit, sys, threading
from nexus_trio import Producer, TransportError
from tests.support.brokers import Note

class Client(Producer):
    def __del__(self):
        try:
            self.send(Note(3))
        except TransportError as error:
            print(error)
        self.close()

def send_after_the_main_thread():
    threading.main_thread().join()
    client.send(Note(1))

client = Client(sys.argv[1])
threading.Thread(target=send_after_the_main_thread).start()
atexit.register(client.send, Note(2))
"""


async def test_it_sends_for_as_long_as_python_has_threads_and_never_holds_up_the_exit(redis_server):
    broker = Redis(redis_server)
    by_name = broker.dsn.replace("127.0.0.1", "localhost")
    command = [sys.executable, "-c", EXITING, by_name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Python is exiting" in done.stdout
    async with broker.open() as transport:
        assert numbers(await take(transport, 2)) == [1, 2]


@pytest.mark.parametrize(
    "dsn", ["redis://{}/a", "amqp://{}/%2f/a", "kafka://{}/a", "postgresql://{}/a"]
)
@pytest.mark.parametrize("silent", [False, True])
def test_a_broker_that_is_away_gives_an_error_in_time(dsn, silent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1] if silent else free_port()}"

        def seconds_to_fail():
            began, producer = time.monotonic(), Producer(dsn.format(address), timeout=0.3)
            with pytest.raises(TransportError), producer:
                producer.send(Order(1))
            return time.monotonic() - began

        assert any(seconds_to_fail() < 5 for _ in range(3))  # the machine may stall once or twice


@contextmanager
def frozen(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


@pytest.mark.parametrize("kind", [Redis, Rabbit, Kafka, Postgresql])
async def test_a_frozen_broker_fails_a_send_in_time_and_a_later_one_goes_through(request, kind):
    broker = kind(server := request.getfixturevalue(kind.fixture))
    with Producer(broker.dsn, timeout=1) as producer:

        def sends(number):
            with suppress(TransportError):
                return producer.send(Note(number))

        def seconds_to_fail():
            wait_until(lambda: sends(0))
            with frozen(server):
                began = time.monotonic()
                with pytest.raises(TransportError):
                    producer.send(Note(1))
                return time.monotonic() - began

        assert any(seconds_to_fail() < 3 for _ in range(3))  # the machine may stall once or twice
        wait_until(lambda: sends(2))
    async with broker.open() as transport:
        while numbers(await take(transport, 1)) != [2]:
            pass


@pytest.mark.parametrize("kind", [Redis, Rabbit, Kafka, Postgresql])
async def test_the_first_send_after_a_restart_goes_through(request, kind, monkeypatch):
    """One producer sends during the restart, and one does not notice it."""
    broker = kind(server := request.getfixturevalue(kind.fixture))
    with Producer(broker.dsn) as idle, Producer(broker.dsn) as busy:
        for producer in (idle, idle, busy, busy):
            producer.send(Note(0))
        server.stop()
        try:
            with monkeypatch.context() as briefly:
                briefly.setattr(busy._connections, "_timeout", 2)
                with pytest.raises(TransportError):
                    busy.send(Note(0))
        finally:
            server.start()
        idle.send(Note(1))
        busy.send(Note(2))
    async with broker.open() as transport:
        found = []
        while 2 not in found:
            found += numbers(await take(transport, 1))
    assert [number for number in found if number] == [1, 2]


def test_a_send_that_is_cancelled_in_asyncio_leaves_the_producer_usable(redis_server):
    async def main():
        async with AsyncProducer(Redis(redis_server).dsn) as producer:
            await producer.send(Note(0))
            with frozen(redis_server), pytest.raises(TimeoutError):
                await asyncio.wait_for(producer.send(Note(1)), 0.05)
            return await producer.send(Note(2))

    assert len(asyncio.run(main())) == 32


def test_a_trio_block_that_is_cancelled_still_closes_the_producer(tmp_path):
    async def main():
        with trio.CancelScope() as scope:
            async with AsyncProducer(f"sqlite:///{tmp_path}/queue.db") as producer:
                await producer.send(Note(0))
                scope.cancel()
                await producer.send(Note(1))
        return scope.cancelled_caught

    assert trio.run(main)
    assert [each.name for each in tmp_path.iterdir() if each.name.endswith("-wal")] == []


FORKING_DURING_AN_ASK = """
import asyncio, os, sys, threading, trio
from nexus_trio import LifecycleThresholds, Worker
from nexus_trio.messenger.replies import Replies
from tests.support.messages import Order

worker = Worker(sys.argv[1])

@worker.handler
async def double(order: Order):
    return 2 * order.id

async def wait_for_both_questions():
    async with worker.connect() as queue:
        while (await queue.statistics()).ready < 2:
            await trio.sleep(0.01)

async def look_far_away(self, look=Replies._look):
    looking.set()
    await trio.sleep(0.05)
    await look(self)

Replies._look = look_far_away
replies, looking = [], threading.Event()
askers = [
    threading.Thread(target=lambda ask=ask: replies.append(ask()))
    for ask in (
        lambda: worker.producer().ask(Order(1)),
        lambda: asyncio.run(worker.async_producer().ask(Order(2))),
    )
]
for thread in askers:
    thread.start()
trio.run(wait_for_both_questions)
if not os.fork():
    trio.run(lambda: worker.run(thresholds=LifecycleThresholds(message_limit=2)))
    os._exit(0)
children = 1
while any(thread.is_alive() for thread in askers):
    if looking.wait(0.1):  # a fork comes during every look for the reply
        looking.clear()
        children += bool(os.fork() or os._exit(0))
for _ in range(children):
    os.wait()
print(sorted(replies))
"""


def test_forks_do_not_wait_for_a_reply_and_the_ask_goes_on_between_them(redis_server):
    command = [sys.executable, "-W", "ignore", "-c", FORKING_DURING_AN_ASK, Redis(redis_server).dsn]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("[2, 4]\n", "")


def test_ids_differ_even_if_the_generator_repeats_itself(monkeypatch):
    """As it does on both sides of a fork, and in each copy of a machine's snapshot."""
    monkeypatch.setattr(sends, "_random_bits", lambda _: 7)
    producer, ids = Producer("memory://"), set()
    for process, now in (1, 5), (2, 5), (1, 6):
        monkeypatch.setattr(sends, "os", SimpleNamespace(getpid=partial(int, process)))
        monkeypatch.setattr(time, "time_ns", partial(int, now))
        ids.add(producer.send(Order(1)))
    assert list(map(len, ids)) == [32] * 3


FORKING_FOR_EACH_SEND = """
import os
from nexus_trio import Producer
from tests.support.messages import Order

for _ in range(3):
    if not os.fork():
        print(Producer("memory://").send(Order(1))[:10], flush=True)
        os._exit(0)
    os.wait()
"""


def test_the_ids_of_forked_processes_do_not_begin_alike():
    command = [sys.executable, "-c", FORKING_FOR_EACH_SEND]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (len(set(done.stdout.split())), done.stderr) == (3, "")
