"""SIGTERM and Ctrl-C, at each stage of a worker's life."""

from signal import SIGINT, SIGQUIT, SIGTERM

import pytest

from nexus_trio import TransportStatistics
from tests.support.processes import wait_until
from tests.support.stuck import NO_FORCE_AT_A_SECOND_CTRL_C

CONSUME = ("consume", "orders:worker")
WAITS = "note('began'); await wait_for('go'); note(order.order_id)"
BLOCKS = "note('began'); time.sleep(600)"


def start_busy(project, body, *args, before=""):
    project.app(body, before=before)
    project.fill(5)
    worker = project.start(*CONSUME, *args)
    project.wait_for("notes", "began")
    return worker


def test_sigterm_repeats_no_message(project):
    project.app("note(order.order_id); await trio.sleep(0 if os.path.exists('go') else 0.002)")
    project.fill(3000)
    for goal in (50, 300):
        worker = project.start(*CONSUME)
        wait_until(lambda goal=goal: len(project.handled()) >= goal)
        worker.terminate()
        assert worker.wait(60) == 0
        assert "Stopped: received SIGTERM" in project.read("stderr").splitlines()[-1]
        assert project.counts() == TransportStatistics(3000 - len(project.handled()), 0, 0, 0)
    project.write("go", "")
    project.run(*CONSUME, "--until-empty")
    assert sorted(project.handled()) == list(range(3000))


@pytest.mark.parametrize("first", [SIGINT, SIGTERM, SIGQUIT])
def test_a_signal_lets_the_running_handler_finish_and_a_sigterm_adds_nothing(project, first):
    worker = start_busy(project, WAITS)
    worker.send_signal(first)
    project.wait_for("stderr", "Stopping")
    worker.terminate()
    project.write("go", "")
    assert worker.wait(60) == 0
    assert project.handled() == [0]
    assert project.counts() == TransportStatistics(4, 0, 0, 0)


def test_the_shutdown_timeout_cuts_a_handler_off_and_hands_its_message_back(project):
    worker = start_busy(project, WAITS, "--shutdown-timeout", "0.1")
    worker.terminate()
    assert worker.wait(60) == 0
    assert "cut off" in project.read("stderr")
    assert project.counts() == TransportStatistics(5, 0, 0, 0)


def test_a_second_ctrl_c_cancels_the_handler_and_hands_its_message_back(project):
    worker = start_busy(
        project, WAITS, "--shutdown-timeout=600", before=NO_FORCE_AT_A_SECOND_CTRL_C
    )
    worker.send_signal(SIGINT)
    project.wait_for("stderr", "Stopping")
    worker.send_signal(SIGINT)
    assert worker.wait(60) == 0
    assert [message.attempts for message in project.queued()] == [0] * 5


def test_a_second_ctrl_c_ends_a_blocked_loop_by_force(project):
    worker = start_busy(project, "print('so far'); " + BLOCKS, "--shutdown-timeout", "600")
    wait_until(lambda: worker.send_signal(SIGINT) or worker.poll() is not None)
    assert worker.returncode == 3
    assert "Ended by force" in project.read("stderr")
    assert project.read("stdout") == "so far\n"
    counts = project.counts()
    assert counts.ready + counts.in_flight == 5


def test_sigterm_ends_a_blocked_loop_by_force_once_its_time_is_up(project):
    worker = start_busy(project, BLOCKS, "--shutdown-timeout", "0")
    worker.terminate()
    assert worker.wait(60) == 3
    assert "after SIGTERM" in project.read("stderr")


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
def test_a_signal_during_a_slow_import_is_a_clean_stop(project, number):
    project.app(before=BLOCKS)
    worker = project.start(*CONSUME)
    project.wait_for("notes", "began")
    worker.send_signal(number)
    assert worker.wait(60) == 0
    (line,) = project.read("stderr").splitlines()
    assert f"Stopped during start-up: received {number.name}" in line


@pytest.mark.parametrize(
    ("entering", "handled"), [("await wait_for('never')", False), ("pass", True)]
)
def test_a_signal_unwinds_the_lifespan_whether_or_not_it_is_entered(project, entering, handled):
    lifespan = f"""
    @contextlib.asynccontextmanager
    async def lifespan():
        try:
            note("entering"); {entering}
            yield
            await trio.sleep(0.05); note("awaited")
        finally:
            note("left")
    """
    project.app(before=lifespan, args="lifespan=lifespan")
    project.fill(1)
    worker = project.start(*CONSUME)
    project.wait_for("notes", "0" if handled else "entering")
    worker.terminate()
    assert worker.wait(60) == 0
    between = ["0", "awaited"] if handled else []
    assert project.read("notes").split() == ["entering", *between, "left"]
