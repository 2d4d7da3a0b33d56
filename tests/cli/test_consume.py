"""`consume` as a real process: limits, logs and exit codes."""

import re
import subprocess

import pytest

from nexus_trio import TransportStatistics
from tests.support.processes import wait_until

CONSUME = ("consume", "orders:worker")


def test_the_first_example_ships_an_order(project):
    project.write(
        "orders.py",
        """
        import attrs
        from nexus_trio import Worker

        @attrs.frozen
        class OrderPlaced:
            order_id: int

        worker = Worker("sqlite:///orders.db")

        @worker.handler
        async def ship(order: OrderPlaced) -> None:
            print("shipping", order.order_id)
        """,
    )
    project.run("send", "orders:worker", "OrderPlaced", '{"order_id": 1}')
    assert project.stats()["ready"] == 1
    limits = ["--limit", "10000", "--memory-limit", "128M", "--time-limit", "3600"]
    terminal = project.start_on_terminal(*CONSUME, *limits)
    wait_until(lambda: "shipping 1" in terminal.text)
    terminal.process.terminate()
    assert terminal.wait() == 0
    assert project.counts() == TransportStatistics(0, 0, 0, 0)


def test_a_limit_of_137_handles_exactly_137_and_leaves_none_in_flight(project):
    project.fill(1000)
    log = project.run(*CONSUME, "--limit", "137").stderr
    assert project.handled() == list(range(137))
    assert project.counts() == TransportStatistics(863, 0, 0, 0)
    last = log.splitlines()[-1]
    assert "Stopped: 137 messages reached the limit of 137. 137 messages processed" in last


def test_a_leaking_handler_is_recycled_near_the_memory_limit(project):
    project.app("leak.append(b'x' * 2**20); await trio.sleep(0.02)", before="leak = []")
    project.fill(400)
    last = project.run(*CONSUME, "-m", "96M", "--until-empty").stderr.splitlines()[-1]
    reached = int(re.search(r"Stopped: memory (\d+) bytes", last)[1])
    assert 96 <= reached / 2**20 < 120
    counts = project.counts()
    assert counts.ready > 250
    assert counts.in_flight == 0


def test_a_time_limit_stops_an_idle_worker_which_never_loads_rich(project):
    project.app(before="import atexit; atexit.register(lambda: print('rich' in sys.modules))")
    result = project.run(*CONSUME, "-t", "0.1", "--sleep", "30")
    assert "Stopped: uptime" in result.stderr.splitlines()[-1]
    assert result.stdout == "False\n"


def test_a_failure_limit_stops_the_worker_and_its_log_cannot_drive_a_terminal(project):
    project.app(r"raise ValueError('a\x1b[2Jb\rc\n2030-01-01 forged')")
    project.fill(1)
    log = project.run(*CONSUME, "-f", "1").stderr
    assert "Stopped: 1 failures reached the limit of 1" in log.splitlines()[-1]
    assert "Traceback" in log
    assert r"a\x1b[2Jb\rc" in log
    assert "\x1b" not in log
    assert "\n2030" not in log


@pytest.mark.parametrize(
    ("set_up", "ours"),
    [
        ("logging.basicConfig(level='INFO', format='mine %(message)s')", "mine Stopped"),
        ("logging.getLogger('shop').addHandler(logging.StreamHandler())", "cli: Stopped"),
    ],
)
def test_the_users_logging_is_neither_replaced_nor_doubled(project, set_up, ours):
    project.app("logging.getLogger('shop').warning('low stock')", before=set_up)
    project.fill(1)
    log = project.run(*CONSUME, "--until-empty").stderr
    assert (log.count("low stock"), log.count("Stopped"), log.count(ours)) == (1, 1, 1)
    assert "WARNING" not in log


def test_a_closed_pipe_stops_the_worker_and_fails_no_message(project):
    project.app("print('x' * 1000); note(order.order_id)")
    project.fill(5000)
    worker = project.start(*CONSUME, stdout=subprocess.PIPE)
    worker.stdout.readline()
    worker.stdout.close()
    assert worker.wait(60) == 0
    log = project.read("stderr")
    assert "the output was closed" in log.splitlines()[-1]
    assert "Broken" not in log
    assert project.counts() == TransportStatistics(5000 - len(project.handled()), 0, 0, 0)
