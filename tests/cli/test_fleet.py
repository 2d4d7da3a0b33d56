"""`--processes`, on real processes."""

import math
import os
import signal
import subprocess
import time
from itertools import pairwise
from textwrap import dedent

import pytest

from nexus_trio import TransportStatistics
from nexus_trio.cli.fleet.orders import from_line, line_of
from nexus_trio.cli.monitoring.reports import Report
from nexus_trio.worker.progress import RunningCall
from tests.support.fleet import Fleet, Tally
from tests.support.processes import wait_until
from tests.support.stuck import NO_FORCE_AT_A_SECOND_CTRL_C, NOTE_PHASES, is_gone, pids, write_app

ONE = ("consume", "orders:worker", "--processes", "1")
TWO = ("consume", "orders:worker", "--processes", "2")


def wait_for(project, event, count):
    wait_until(lambda: len(set(pids(project, event))) >= count, f"{count} times {event}")
    return pids(project, event)


def stop(parent, code=0):
    parent.terminate()
    assert parent.wait(60) == code


def test_fifty_recycles_under_load_lose_and_repeat_nothing(project):
    fleet = Fleet(project, f"sqlite:///{project.folder}/jobs.db")
    fleet.send(10_400)
    parent = fleet.add("--processes", "2", "--limit", "200", "--until-empty")
    assert parent.wait(300) == 0, fleet.log
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)
    assert fleet.log.count("Recycling the worker") >= 50


@pytest.mark.parametrize(
    ("limit", "work", "is_near"),
    [
        ("-t1", "pass", "False"),
        ("-l150", "pass", "order.order_id == 140"),
        ("-m200M", "kept.append(b'x' * 2**20)", "process.resident_memory() > 190 * 2**20"),
    ],
    ids=["time", "messages", "memory"],
)
def test_the_successor_is_ready_before_the_old_worker_leaves(project, limit, work, is_near):
    # Just short of its limit the old worker waits, so the successor's start may take any time.
    body = f"""{work}; await trio.sleep(0.02)
    while {is_near} and open("notes").read().count("ready") < 2: await trio.sleep(0.01)"""
    write_app(project, body, "kept = []")
    project.fill(2000)
    parent = project.start(*ONE, limit)
    wait_for(project, "began", 2)
    stop(parent)
    old, new = pids(project, "ready")[:2]
    notes = project.read("notes")
    assert notes.index(f"ready:{new}") < notes.index(f"left:{old}")
    assert len(project.handled()) == len(set(project.handled()))


def test_sighup_loads_new_code_one_place_at_a_time(project):
    write_app(project)
    parent = project.start(*TWO)
    old = wait_for(project, "ready", 2)
    write_app(project, "note('new')", enter="note('loading'); await trio.sleep(0.3)")
    parent.send_signal(signal.SIGHUP)
    wait_until(lambda: all(map(is_gone, old)))
    events = [line.partition(":")[0] for line in project.read("notes").split()[2:]]
    assert [each for each in events if each != "left"] == ["loading", "ready"] * 2
    assert events.index("ready") < events.index("left")
    project.fill(1)
    project.wait_for("notes", "new")
    stop(parent)


@pytest.mark.parametrize("crash", ["os._exit(9)", "1 / 0"])
def test_a_worker_that_keeps_crashing_is_replaced_ever_more_slowly(project, crash):
    once_it_consumes = f"""
    async def crash():
        note(f"born:{{int(__import__('psutil').Process().create_time() * 1000)}}")
        while f"phase-consuming:{{os.getpid()}}" not in open("notes").read().split():
            await trio.sleep(0.01)
        {crash}
    """
    after = NOTE_PHASES + dedent(once_it_consumes)
    write_app(project, after=after, enter="background.start_soon(crash)")
    parent = project.start(*ONE)
    wait_for(project, "born", 6)
    parent.terminate()
    parent.wait(60)
    gaps = [b - a for a, b in pairwise(pids(project, "born"))]
    assert gaps[4] > 700  # milliseconds: the backoff has doubled at least three times


def test_failing_starts_end_the_parent(project):
    write_app(project, enter="1 / 0")
    assert "Giving up" in project.run(*ONE, code=1).stderr


def test_a_wrong_app_gives_one_message(project):
    [line] = project.run(
        "consume", "nowhere:worker", "--processes", "3", code=2
    ).stderr.splitlines()
    assert line.startswith("Error: there is no module 'nowhere'")


def test_a_broker_that_goes_away_later_is_waited_for(project, redis_server):
    fleet = Fleet(project, f"redis://{redis_server.address}/fleet-away/group")
    parent = fleet.add("--processes", "1")
    project.wait_for("log", "Consuming")
    redis_server.kill()
    try:
        parent.send_signal(signal.SIGHUP)
        project.wait_for("log", "Waiting for the broker")
    finally:
        redis_server.start()
    wait_until(lambda: fleet.log.count("Consuming") == 2)
    fleet.send(5)
    fleet.wait_for(5)
    fleet.stop(parent)


def test_a_child_that_keeps_the_gil_is_ended_and_replaced(project):
    write_app(project, "hold_the_gil()", options="timeout=0.3")
    project.fill(1)
    project.start(*ONE)
    first = wait_for(project, "ready", 2)[0]
    assert is_gone(first)
    assert "hold_the_gil" in project.read("stderr")


def test_no_child_outlives_a_killed_parent(project):
    write_app(project, "hold_the_gil()")
    project.fill(1)
    parent = project.start(*TWO)
    children = wait_for(project, "ready", 2)
    wait_for(project, "began", 1)
    parent.kill()
    wait_until(lambda: all(map(is_gone, children)))


def test_a_paused_parent_does_not_blame_its_paused_child(project):
    write_app(project, options="timeout=0.3")
    parent = project.start(*ONE)
    project.wait_for("stderr", "Consuming")
    [child] = pids(project, "ready")
    for pid in (parent.pid, child):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(2.2)
    os.kill(parent.pid, signal.SIGCONT)
    time.sleep(0.1)
    os.kill(child, signal.SIGCONT)
    project.fill(1)
    assert wait_for(project, "began", 1) == [child]
    stop(parent)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
def test_a_signal_lets_running_handlers_finish(project, number):
    write_app(project, "while not os.path.exists('go'): await trio.sleep(0.01)")
    project.fill(1)
    parent = project.start(*TWO)
    wait_for(project, "began", 1)
    parent.send_signal(number)
    project.wait_for("stderr", "Running handlers have")
    project.write("go")
    assert parent.wait(60) == 0
    assert project.handled() == [0]


def test_a_second_ctrl_c_stops_at_once_and_hands_back(project):
    write_app(project, "await trio.sleep(600)", NO_FORCE_AT_A_SECOND_CTRL_C)
    project.fill(1)
    parent = project.start(*ONE, "--shutdown-timeout", "600")
    wait_for(project, "began", 1)
    parent.send_signal(signal.SIGINT)
    project.wait_for("stderr", "Running handlers have")
    parent.send_signal(signal.SIGINT)
    assert parent.wait(60) == 0
    assert project.counts().ready == 1


@pytest.mark.parametrize(("leave", "code"), [("1 / 0", 1), ("time.sleep(600)", 3)])
def test_the_last_workers_failure_is_the_parents_exit_code(project, leave, code):
    write_app(project, leave=leave)
    project.env |= {"NEXUS_TRIO_PROCESSES": "1", "NEXUS_TRIO_UNTIL_EMPTY": "1"}
    log = project.run("consume", "orders:worker", "--shutdown-timeout", "0", code=code).stderr
    assert f"exited with {code}" in log


def test_a_successor_that_is_never_needed_leaves_its_lifespan_as_any_worker_does(project, loop):
    leave = "await anyio.sleep(0.01); note(f'closed:{os.getpid()}')"
    write_app(project, "await anyio.sleep(0.02)", NOTE_PHASES, leave=leave, loop=loop)
    project.fill(99)  # the limit seems near, and then the queue is idle
    parent = project.start(*ONE, "--limit", "100")
    first, successor = dict.fromkeys(wait_for(project, "phase-ready", 2))
    stop(parent)
    assert sorted(pids(project, "closed")) == sorted([first, successor])
    assert set(pids(project, "began")) == {first}
    assert project.counts() == TransportStatistics(99 - len(project.handled()), 0, 0, 0)


@pytest.mark.parametrize("stderr", [{}, {"stderr": subprocess.STDOUT}], ids=["stdout", "both"])
def test_a_closed_pipe_stops_the_parent_too(project, stderr):
    write_app(project, "print('x' * 10_000); await trio.sleep(0.01)")
    project.fill(1000)
    parent = project.start(*ONE, stdout=subprocess.PIPE, **stderr)
    while not parent.stdout.readline().startswith(b"x"):
        pass
    parent.stdout.close()
    assert parent.wait(60) == 0
    assert project.counts() == TransportStatistics(1000 - len(project.handled()), 0, 0, 0)


def test_a_report_reaches_the_parent_though_a_call_ended_as_it_was_read():
    report = Report(running=(RunningCall("ship", "OrderPlaced", "1", 1, -math.inf, 1),))
    assert from_line(line_of(report), Report) == report


def test_an_argument_that_is_not_utf_8_reaches_the_worker(project):
    write_app(project)
    [line] = project.run(*ONE, "\udcff", code=2).stderr.splitlines()
    assert r"no endpoint '\udcff'" in line
