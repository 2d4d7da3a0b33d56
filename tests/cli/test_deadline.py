"""The hard deadline, on real processes: what it ends, and what it leaves alone."""

import json
import signal
import time

import pytest

from tests.support.processes import wait_until
from tests.support.stuck import LIMITS_WAIT_FOR_A_CALL, pids, write_app

CONSUME = ("consume", "orders:worker")
BLOCK = "time.sleep(600)"
DEAF = "await ignore_cancellation()"


@pytest.mark.parametrize(
    ("loop", "kind", "stuck"),
    [
        *((loop, "async def", stuck) for loop in ("trio", "asyncio") for stuck in (BLOCK, DEAF)),
        ("trio", "def", BLOCK),
    ],
)
def test_a_stuck_handler_is_shown_and_its_message_is_parked_in_the_end(project, loop, kind, stuck):
    write_app(
        project,
        f"if order.order_id == 1: {stuck}",
        kind=kind,
        options="timeout=0.3",
        lease=1,
        loop=loop,
    )
    project.fill(3)
    log = project.run(*CONSUME, "--until-empty", code=3).stderr
    assert "OrderPlaced(order_id=1) in hand" in log
    assert stuck in log
    assert "click" not in log
    assert "runpy" not in log
    codes = []
    while 0 not in codes:
        # A blocked loop cannot count its attempt, so it is parked after four crashes.
        assert len(codes) < (4 if (kind, stuck) == ("async def", BLOCK) else 3), project.read(
            "stderr"
        )
        codes.append(project.start(*CONSUME, "--until-empty").wait(60))
    assert set(codes) <= {0, 3}
    assert set(project.handled()) == {0, 2}
    assert project.counts().failed == 1


@pytest.mark.parametrize(
    ("limit", "word", "body"),
    [("-t0.5", "uptime", BLOCK), ("-m200M", "memory", f"kept = b'x' * 2**28; {BLOCK}")],
)
def test_a_loop_that_is_blocked_past_a_limit_is_ended(project, loop, limit, word, body):
    write_app(project, body, LIMITS_WAIT_FOR_A_CALL, loop=loop)
    project.fill(2)
    log = project.run(*CONSUME, limit, "--shutdown-timeout", "0", code=3).stderr
    assert all(text in log for text in (word, BLOCK, "OrderPlaced(order_id=0) in hand"))
    counts = project.counts()
    assert counts.ready + counts.in_flight == 2


@pytest.mark.parametrize("stuck", [BLOCK, DEAF])
def test_a_lifespan_whose_clean_up_sticks_is_shown_and_ended(project, loop, stuck):
    write_app(project, leave=stuck, loop=loop)
    project.fill(1)
    log = project.run(*CONSUME, "-l1", "--shutdown-timeout", "0.2", code=3).stderr
    assert stuck in log
    assert project.counts().in_flight == project.counts().ready == 0


def test_a_lingering_thread_is_shown_and_ended_in_the_logs_format(project):
    write_app(project, f"threading.Thread(target=lambda: {BLOCK}, name='lingers').start()")
    project.fill(1)
    log = project.run(*CONSUME, "-l1", "--log-format", "json", code=3).stderr
    last = str([json.loads(line) for line in log.splitlines()][-1])
    assert "lingers is at" in last
    assert BLOCK in last


def test_a_loop_of_calls_that_each_keep_the_gil_is_ended(project):
    write_app(project, "while True: hold_the_gil(1)", options="timeout=0.3")
    project.fill(1)
    assert "hold_the_gil" in project.run(*CONSUME, code=3).stderr


def test_a_worker_with_no_parent_that_keeps_the_gil_is_ended(project):
    enter = "deadline._SHORTEST_GIL_SECONDS = 1"
    write_app(project, "hold_the_gil()", options="timeout=0.3", enter=enter)
    project.fill(1)
    assert "hold_the_gil" in project.run(*CONSUME, code=1).stderr


def test_a_blocking_call_within_its_timeout_is_left_alone(project):
    write_app(project, "time.sleep(1.5)", options="timeout=30")
    project.fill(1)
    project.run(*CONSUME, "--until-empty")
    assert project.handled() == [0]


def test_many_short_blocking_calls_in_a_row_are_no_blocked_loop(project, loop):
    write_app(project, "time.sleep(0.1)", options="timeout=0.8, concurrency=20", loop=loop)
    project.fill(20)
    project.run(*CONSUME, "--until-empty")
    assert set(project.handled()) == set(range(20))


def test_a_recycle_waits_for_a_slow_handler_and_exits_with_the_chosen_code(project):
    write_app(project, "await trio.sleep(3)", LIMITS_WAIT_FOR_A_CALL)
    project.fill(1)
    project.env |= {"NEXUS_TRIO_TIME_LIMIT": "1", "NEXUS_TRIO_RECYCLE_EXIT_CODE": "75"}
    project.run(*CONSUME, code=75)
    assert project.handled() == [0]


def test_a_worker_that_was_paused_or_idle_for_longer_than_its_timeout_goes_on(project):
    write_app(project, options="timeout=0.3")
    worker = project.start(*CONSUME, "--recycle-exit-code", "75")
    project.wait_for("stderr", "Consuming")
    worker.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    worker.send_signal(signal.SIGCONT)
    time.sleep(1)
    project.fill(1)
    project.wait_for("notes", "\n0\n")
    worker.terminate()
    assert worker.wait(60) == 0


@pytest.mark.parametrize(
    ("kind", "wait"),
    [("async def", "await anyio.sleep(600)"), ("def", BLOCK), ("async def", BLOCK)],
)
def test_sigusr1_shows_where_the_users_code_waits(project, loop, kind, wait):
    write_app(project, wait, kind=kind, options="concurrency=50", loop=loop)
    project.fill(3)
    worker = project.start(*CONSUME)
    # A task that has noted its start may not be waiting yet, unless the next one has started.
    wait_until(lambda: len(pids(project, "began")) >= (1 if wait == BLOCK else 2))
    worker.send_signal(signal.SIGUSR1)
    project.wait_for("stderr", "orders.py")
    shown = project.read("stderr")
    assert "ship at" in shown or "in ship" in shown
    assert "slot x" in shown
    assert "click" not in shown
    assert len(shown.splitlines()) < 45


def test_leases_are_renewed_while_a_handler_blocks_the_asyncio_loop(project):
    write_app(project, "time.sleep(2.5)", lease=1, loop="asyncio")
    project.fill(1)
    first = project.start(*CONSUME, "--until-empty")
    project.wait_for("notes", "began")
    project.run(*CONSUME, "--until-empty")  # it would take the message if the lease ran out
    assert (first.wait(60), project.handled()) == (0, [0])
