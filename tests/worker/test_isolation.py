"""Nothing that one call changes or raises reaches another message, or the worker."""

import asyncio
import logging
import signal
import sys
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import anyio
import attrs
import pytest
import trio

from nexus_trio import HandlerContext, MessageParked, RetryAfter, RetryPolicy, Worker
from tests.support.messages import Order, orders
from tests.support.workers import drain, left, parked, send

tenant = ContextVar("tenant", default="nobody")
KINDS = ["async", "awaiting", "def", "batch"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@attrs.define
class Mail:
    recipients: list[str]


def register(worker, kind, cls, body, **options):
    """A handler of that kind, which calls `body(message)`."""

    async def plain(message):
        body(message)

    async def awaiting(message):
        await anyio.sleep(0.001)
        body(message)
        await anyio.sleep(0.001)

    async def batch(message):
        for each in message:
            body(each)

    function = {"async": plain, "awaiting": awaiting, "def": lambda message: body(message)}
    function = function.get(kind, batch)
    function.__annotations__ = {"message": list[cls] if kind == "batch" else cls}
    worker.handler(**options)(function)


@each_kind
@pytest.mark.parametrize("error", [OSError(), RetryAfter(0), RetryAfter(100)], ids=repr)
async def test_each_attempt_gets_the_message_as_it_was_sent(loop, autojump_clock, kind, error):
    worker, seen = Worker("memory://", loop=loop), []

    def deliver(mail):
        seen.append(list(mail.recipients))
        mail.recipients.pop()
        if len(seen) < 3:
            raise error

    register(worker, kind, Mail, deliver)
    await send(worker, [Mail(["ada", "bob"])])
    await drain(worker)
    assert seen == [["ada", "bob"]] * 3


async def test_the_halves_of_a_failed_batch_are_as_they_were_sent(loop, autojump_clock):
    worker, seen = Worker("memory://", loop=loop), []

    @worker.handler
    async def deliver(batch: list[Mail]):
        seen.extend(len(mail.recipients) for mail in batch)
        for mail in batch:
            mail.recipients.clear()
        assert len(batch) == 1

    await send(worker, [Mail(["ada"])] * 4)
    await drain(worker)
    assert seen == [1] * 12


@each_kind
@pytest.mark.parametrize("lifespan", ["none", "async", "def"])
async def test_each_call_begins_with_the_context_that_the_lifespan_left(
    loop, autojump_clock, kind, lifespan
):
    @contextmanager
    def in_thread():
        token = tenant.set("the house")
        yield
        tenant.reset(token)

    @asynccontextmanager
    async def on_loop():
        with in_thread():
            yield

    worker = Worker(
        "memory://", loop=loop, lifespan={"async": on_loop, "def": in_thread}.get(lifespan)
    )
    seen = []

    def body(order):
        seen.append(tenant.get())
        tenant.set(f"tenant {order.id}")

    register(worker, kind, Order, body, **({"batch_size": 1} if kind == "batch" else {}))
    await send(worker, orders(3))
    await drain(worker)
    assert seen == ["nobody" if lifespan == "none" else "the house"] * 3
    assert tenant.get() == "nobody"


async def test_a_call_keeps_its_context_across_waits_tasks_and_threads():
    worker, seen = Worker("memory://"), []

    async def look():
        seen.append(tenant.get())

    def in_thread():
        tenant.set(tenant.get() + " in a thread")
        trio.from_thread.run(look)

    @worker.handler
    async def ship(order: Order):
        token = tenant.set("ada")
        async with anyio.create_task_group() as nursery:
            nursery.start_soon(look)
        await trio.to_thread.run_sync(in_thread)
        await look()
        tenant.reset(token)

    await send(worker, orders(1))
    await drain(worker)
    assert (seen, await left(worker)) == (["ada", "ada in a thread", "ada"], {})


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NoWords(Exception):
    def __str__(self):
        sys.exit()


class Empty(Exception):
    __hash__ = None

    def __len__(self):
        return 0


@attrs.frozen
class Frozen(Exception):
    code: int = 1


def caused_by(error):
    try:
        raise ValueError from error
    except ValueError as outer:
        return outer


ODD_ERRORS = {
    "exit": lambda: SystemExit(0),
    "interrupt": KeyboardInterrupt,
    "generator": GeneratorExit,
    "asyncio": asyncio.CancelledError,
    "group": lambda: BaseExceptionGroup("", [SystemExit(), ValueError()]),
    "getattr": NoAttributes,
    "cause": lambda: caused_by(NoAttributes()),
    "str": NoWords,
    "falsy": Empty,
    "frozen": Frozen,
    "stop": StopAsyncIteration,
}


@each_kind
@pytest.mark.parametrize("name", ODD_ERRORS)
async def test_any_error_fails_only_its_own_attempt(loop, autojump_clock, caplog, kind, name):
    events, handled = [], set()
    worker = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=1), events=events.append)

    def body(order):
        if order.id == 1:
            raise ODD_ERRORS[name]()
        handled.add(order.id)

    register(worker, kind, Order, body, concurrency=2)
    await send(worker, orders(3))
    assert await drain(worker) == "the queue is empty"
    [failed] = await parked(worker)
    [event] = [each for each in events if isinstance(each, MessageParked)]
    assert (handled, failed.id, failed.attempts) == ({0, 2}, "2", 2)
    assert type(event.exception) is type(ODD_ERRORS[name]())
    assert "in body" in failed.traceback
    assert [record.levelno for record in caplog.records] == [logging.WARNING, logging.ERROR]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_raises_in_a_handler_still_stops_the_worker(number):
    worker = Worker("memory://")

    @worker.handler
    async def ship(order: Order):
        signal.raise_signal(number)

    async def main():
        await send(worker, orders(1))
        await drain(worker)

    # A test run that was started in the background inherits an ignored SIGINT.
    handler = signal.default_int_handler if number == signal.SIGINT else lambda *_: sys.exit(9)
    before = signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
            trio.run(main)
    finally:
        signal.signal(number, before)
    assert trio.run(left, worker) == {"ready": 1}


@pytest.mark.parametrize("how", ["await", "task", "call"])
async def test_a_send_under_asyncio_run_is_made_once(loop, how):
    worker, mails = Worker("memory://", loop=loop), []

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        async def notify():
            sent = ctx.send(Mail(["ada"]))
            if how != "call":
                await (asyncio.create_task(sent) if how == "task" else sent)

        asyncio.run(notify())

    register(worker, "async", Mail, mails.append)
    await send(worker, orders(1))
    await drain(worker)
    assert (len(mails), await left(worker)) == (1, {})


async def test_a_send_under_another_trio_run_is_refused_before_it_is_made(
    loop,
):
    worker = Worker("memory://", loop=loop, retry=RetryPolicy(max_retries=0))

    @worker.handler
    def ship(order: Order, ctx: HandlerContext):
        async def notify():
            await ctx.send(Order(2))

        trio.run(notify)

    await send(worker, orders(1))
    await drain(worker)
    [failed] = await parked(worker)
    assert "make the handler `async def`" in failed.error
