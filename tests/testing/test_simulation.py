import logging
import os
import random
import re
from contextlib import asynccontextmanager
from functools import partial

import attrs
import pytest
import trio
from opentelemetry import metrics

from nexus_trio import ConfigurationError, HandlerContext, RetryPolicy
from nexus_trio.testing import Faults, open_worker, run, simulate
from tests.support.bank import Deposit, deposit, history, python, worker_for

NONE = Faults(crashes=0, lost_acks=0, outages=0, revocations=0)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")


async def bank(idempotent, count=30):
    credited = []

    async def credit(message: Deposit):
        if not (idempotent and message.id in credited):
            credited.append(message.id)

    app = await deposit(worker_for(credit), Faults(), count)
    assert sorted(credited) == list(range(count)) == sorted(each.id for each in app.handled)


def test_a_double_credit_is_caught_and_its_seed_replays_it():
    with pytest.raises(AssertionError) as first:
        simulate(partial(bank, False), seeds=range(50))
    [note] = first.value.__notes__
    with pytest.raises(AssertionError) as again:
        run(partial(bank, False), seed=int(re.search(r"seed (\d+)", note)[1]))
    assert again.value.__notes__ == [note]
    assert "fault" in note


def test_the_idempotent_fix_passes_a_thousand_seeds():
    simulate(partial(bank, True), seeds=range(1000))


@pytest.mark.parametrize(("in_thread", "times"), [(False, 100), (True, 20)])
def test_one_seed_gives_one_history(in_thread, times):
    assert len({run(partial(history, in_thread), seed=7) for _ in range(times)}) == 1


def test_different_seeds_give_different_histories():
    assert len({run(history, seed=seed) for seed in range(10)}) == 10


def test_another_process_replays_a_seed():
    code = """if True:
    from nexus_trio.testing import run
    from tests.support.bank import history
    print([run(lambda: history(seed % 2), seed=seed) for seed in range(6)])
    """
    here = [run(partial(history, seed % 2), seed=seed) for seed in range(6)]
    assert python(code, env={**os.environ, "PYTHONHASHSEED": "4321"}) == f"{here}\n"


@pytest.mark.parametrize(
    ("kind", "text", "repeats"),
    [
        ("crashes", "the process dies", True),
        ("lost_acks", "is lost", True),
        ("outages", "is away", False),
        ("revocations", "are revoked", True),
    ],
)
def test_each_fault_alone_does_what_it_says(kind, text, repeats):
    faults, repeated, restarted = [], set(), set()

    async def main():
        calls = []

        async def credit(message: Deposit):
            calls.append(message.id)
            await trio.sleep(0.1)

        app = await deposit(worker_for(credit), attrs.evolve(NONE, **{kind: 0.2}), 10)
        assert sorted(each.id for each in app.handled) == list(range(10))
        moments = app.timeline.moments
        faults.extend(m.text for m in moments if m.kind == "fault")
        repeated.add(len(calls) > 10)
        restarted.add(sum(m.kind == "started" and m.actor == "/user/credit" for m in moments) > 1)

    simulate(main, seeds=range(8))
    assert faults
    assert all(text in each for each in faults)
    assert (any(repeated), any(restarted)) == (repeats, kind == "crashes")
    if kind == "crashes":
        assert len(set(faults)) == 2  # with messages in hand, and before the ack


async def flaky(message: Deposit, ctx: HandlerContext):
    if message.id % 3 == 0 and ctx.attempt < 4:
        raise OSError("not yet")


async def slow(message: Deposit):
    await trio.sleep(599)


async def batched(batch: list[Deposit]):
    await trio.sleep(1)


@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (flaky, {"concurrency": 2}),
        (slow, {"retry": RetryPolicy(max_retries=0)}),
        (batched, {"batch_size": 5}),
        (slow, {"concurrency": 4, "key": lambda message: message.id % 3}),
    ],
)
def test_faults_park_nothing_of_a_correct_handler(handler, options):
    async def main():
        app = await deposit(worker_for(handler, **options), Faults(), 16)
        assert not app.failed
        assert sorted(each.id for each in app.handled) == list(range(16))

    simulate(main, seeds=range(20))


def test_wait_idle_waits_for_a_handler_whose_message_was_revoked():
    async def main():
        running, waits = [], [100]

        async def credit(message: Deposit):
            running.append(message)
            await trio.sleep(waits.pop() if waits else 0)
            running.pop()

        faults = attrs.evolve(NONE, revocations=0.7)
        async with open_worker(worker_for(credit, concurrency=4), faults=faults) as app:
            await app.send(Deposit(1))
            await app.wait_idle()
            assert not running

    simulate(main, seeds=range(20))


def test_wait_idle_returns_when_a_revoked_retry_is_the_last_to_go_back():
    async def main():
        async def credit(message: Deposit, ctx: HandlerContext):
            assert ctx.attempt > 1

        faults = attrs.evolve(NONE, revocations=0.5, outages=0.5)
        async with open_worker(worker_for(credit), faults=faults) as app:
            await app.send(Deposit(1))
            await app.wait_idle()
        assert app.handled == [Deposit(1)]

    simulate(main, seeds=range(100))


def test_wait_idle_returns_when_the_last_message_is_purged():
    async def credit(message: Deposit):
        pass

    async def purge_soon():
        await trio.sleep(1)
        async with worker.connect() as transport:
            await transport.purge()

    async def main():
        async with open_worker(worker) as app, trio.open_nursery() as nursery:
            await app.send(Deposit(1), delay=100)
            nursery.start_soon(purge_soon)
            await app.wait_idle()
            assert (app.handled, trio.current_time()) == ([], 1)

    worker = worker_for(credit)
    run(main)


def test_the_block_can_be_left_during_a_crash_or_a_restart():
    entries = []

    async def main():
        inside = []

        @asynccontextmanager
        async def lifespan():
            entries.append(trio.current_time())
            await trio.sleep(1)
            inside.append(True)
            try:
                yield
                await trio.sleep(1)
            finally:
                inside.pop()

        worker = worker_for(batched)
        async with open_worker(worker, lifespan=lifespan, faults=Faults(crashes=0.8)) as app:
            await app.send(Deposit(1))
            await trio.sleep(random.uniform(0, 4))
        assert (inside, app.stop_reason, app.failed) == ([], "the block was left", [])

    simulate(main, seeds=range(40))
    assert any(entries)  # some were restarts


def test_globals_are_restored_even_after_a_failure():
    def state():
        loop = trio._core._run
        return loop._r, loop._ALLOW_DETERMINISTIC_SCHEDULING, random.getstate()

    async def main():
        raise KeyError(random.random())

    before = state()
    with pytest.raises(KeyError):
        run(main)
    assert state() == before


def test_runs_leave_nothing_in_opentelemetry():
    def kept():
        return [len(meter._instruments) for meter in metrics.get_meter_provider()._meters]

    run(history)
    before = kept()
    run(history)
    assert kept() == before


def test_settings_that_could_prove_nothing_are_refused():
    with pytest.raises(ConfigurationError, match="no seeds"):
        simulate(history, seeds=[])
    with pytest.raises(ConfigurationError, match="crashes"):
        Faults(crashes=1)
