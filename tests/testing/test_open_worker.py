import gc
import logging
import time
import weakref
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from nexus_trio import (
    Endpoint,
    HandlerContext,
    LifecycleThresholds,
    MessageRetried,
    RetryAfter,
    RetryPolicy,
    UnrecoverableError,
    Worker,
)
from nexus_trio.testing import open_worker, run
from tests.support.bank import Deposit, python, worker_for


async def accept(message: Deposit):
    pass


async def refuse(message: Deposit):
    raise KeyError("no such account")


@pytest.fixture
async def app():
    async with open_worker(worker_for(accept)) as app:
        yield app


async def test_retries_take_five_lines(autojump_clock):
    async with open_worker(worker_for(refuse)) as app:
        await app.send(Deposit(1))
        await app.wait_idle()
    assert [(each.message, each.attempts) for each in app.failed] == [(Deposit(1), 4)]
    assert [e.attempts for e in app.events if isinstance(e, MessageRetried)] == [1, 2, 3]


async def test_an_hours_limit_takes_five_lines(autojump_clock):
    limits = LifecycleThresholds(time_limit=3600)
    async with open_worker(worker_for(accept), thresholds=limits) as app:
        assert "uptime" in await app.wait_stopped()
    assert trio.current_time() == 3600


async def test_it_works_as_a_fixture(app, autojump_clock):
    await app.send(Deposit(1), delay=86_400 * 30)
    await app.wait_idle()
    assert app.handled == [Deposit(1)]
    assert trio.current_time() == 86_400 * 30
    assert "handled Deposit(id=1)" in str(app.timeline)


async def test_raw_bytes_go_through_the_real_serializer(app, autojump_clock):
    await app.send_raw('{"id": 1}')
    await app.send_raw(b"\xff")
    await app.send_raw("{}", {"type": "Other"})
    await app.wait_idle()
    assert app.handled == [Deposit(1)]
    assert [(each.body, each.message) for each in app.failed] == [(b"\xff", None), (b"{}", None)]


def test_no_extra_file_or_socket_is_needed():
    code = """if True:
    import sys
    sys.modules.update(dict.fromkeys(["aiokafka", "redis", "aiormq", "aio_pika"]))
    from nexus_trio.testing import open_worker, run
    from tests.support.bank import Deposit, Worker
    dsns = dict(k="kafka://x.invalid/t?group=g", r="redis://x.invalid/s/g",
                a="amqp://u:p@x.invalid/%2f/e", s="sqlite:////nowhere/q.db")
    worker = Worker(dsns)
    @worker.handler
    async def accept(message: Deposit): pass
    def refuse(event, args):
        if event == "open" or event.startswith(("socket.", "sqlite3.")):
            raise SystemExit(f"{event} {args}")
    async def main():
        sys.addaudithook(refuse)
        async with open_worker(worker) as app:
            for name in dsns:
                await app.send(Deposit(1), to=name)
            await app.wait_idle()
        print(len(app.handled))
    run(main)
    """
    assert python(code) == "4\n"


async def test_the_workers_own_connect_stays_in_memory_within_the_block(autojump_clock, tmp_path):
    worker = Worker(f"sqlite:///{tmp_path}/real.db")
    worker.handler(accept)
    async with open_worker(worker) as app:
        async with worker.connect() as transport:
            await transport.send(Deposit(1))
        await app.wait_idle()
    assert app.handled == app.sent == [Deposit(1)]
    assert not list(tmp_path.iterdir())
    assert worker.connect.__func__ is Worker.connect


async def test_wait_idle_follows_batches_and_chains_of_sends(autojump_clock):
    worker = Worker({"default": "memory://", "audit": Endpoint("memory://", consume=False)})

    @worker.handler(batch_wait=30)
    async def pass_on(batch: list[Deposit], ctx: HandlerContext):
        for message in batch:
            await ctx.send(
                Deposit(message.id + 1), to="audit" if message.id == 2 else None, delay=5
            )

    async with open_worker(worker) as app:
        await app.send(Deposit(0))
        await app.wait_idle()
        assert app.handled == [Deposit(0), Deposit(1), Deposit(2)]
        assert app.sent == [Deposit(1), Deposit(2), Deposit(3)]
        assert app.sent_to("audit") == [Deposit(3)]


@pytest.mark.parametrize("count", [2, 5])
async def test_wait_idle_sees_a_limit_through_to_the_stop(autojump_clock, count):
    @asynccontextmanager
    async def slow_exit():
        yield
        await trio.sleep(3)

    limits = LifecycleThresholds(message_limit=2)
    async with open_worker(worker_for(accept), thresholds=limits, lifespan=slow_exit) as app:
        for id in range(count):
            await app.send(Deposit(id))
        await app.wait_idle()
        assert len(app.handled) == 2
        assert "messages" in app.stop_reason


async def test_the_lifespan_is_kept_replaced_or_left_out(autojump_clock):
    states = []

    def giving(state):
        return contextmanager(lambda: (yield state))

    worker = Worker("memory://", lifespan=giving("real"))

    @worker.handler
    async def note(message: Deposit, ctx: HandlerContext):
        states.append(ctx.state)

    for options in ({"lifespan": giving("fake")}, {"lifespan": None}, {}):
        async with open_worker(worker, **options) as app:
            await app.send(Deposit(1))
            await app.wait_idle()
    assert states == ["fake", None, "real"]


async def test_an_error_in_the_lifespan_comes_out_bare(autojump_clock):
    with pytest.raises(ZeroDivisionError):
        async with open_worker(worker_for(accept), lifespan=lambda: 1 / 0):
            pass


async def notes_of_a_failing_test(worker):
    with pytest.raises(AssertionError) as caught:  # noqa: PT012
        async with open_worker(worker) as app:
            await app.send(Deposit(1))
            await app.wait_idle()
            assert app.handled
    return caught.value.__notes__


@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("kind", ["handler", "actor"])
async def test_a_failing_test_shows_the_handlers_traceback_once(autojump_clock, retries, kind):
    async def teller(ctx):
        async for message in ctx:
            await refuse(message)

    worker = Worker("memory://", retry=RetryPolicy(max_retries=retries))
    worker.handler(refuse) if kind == "handler" else worker.actor(Deposit)(teller)
    [note] = await notes_of_a_failing_test(worker)
    assert 'raise KeyError("no such account")' in note


async def test_the_error_that_parked_a_message_is_shown_first(autojump_clock):
    errors = [*map(RetryAfter, (1, 2, 3)), OSError("early"), UnrecoverableError("last")]

    async def fail(message: Deposit):
        raise errors.pop(0)

    first, second = await notes_of_a_failing_test(worker_for(fail))
    assert first.endswith("last")
    assert second.endswith("early")


@pytest.mark.parametrize("kind", ["def", "to_thread"])
async def test_a_thread_trips_no_timeout(autojump_clock, kind):
    def block(message: Deposit):
        time.sleep(0.05)

    async def delegate(message: Deposit):
        await trio.to_thread.run_sync(block, message)

    async with open_worker(worker_for(block if kind == "def" else delegate, timeout=0.001)) as app:
        await app.send(Deposit(1))
        await app.wait_idle()
        assert (app.handled, app.stop_reason, trio.current_time()) == ([Deposit(1)], None, 0)


def test_a_run_with_failures_leaves_no_worker_behind():
    async def main():
        worker = Worker("memory://", retry_unreadable=RetryPolicy(1))

        @worker.handler
        async def ship(deposit: Deposit, ctx):
            raise OSError

        async with open_worker(worker) as app:
            await app.send(Deposit(1))
            await app.send_raw("{", {"type": "Deposit"})
            await app.wait_idle()
        return weakref.ref(app)

    logging.disable()  # a captured record would keep its error
    try:
        reference = run(main)
    finally:
        logging.disable(logging.NOTSET)
    gc.collect()
    assert reference() is None
