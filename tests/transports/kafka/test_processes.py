"""Worker processes in one group, on the real broker."""

import signal
import uuid

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.fleet import Fleet, Tally
from tests.support.processes import Project, wait_until

QUICK = "session_timeout_ms=3000&heartbeat_interval_ms=200"


@pytest.fixture
def fleet(kafka, tmp_path):
    topic, admin = uuid.uuid4().hex, AdminClient({"bootstrap.servers": kafka.address})
    admin.create_topics([NewTopic(topic, 6)])[topic].result()
    del admin
    dsn = f"kafka://{kafka.address}/{topic}?group={topic}&{QUICK}"
    with Project(tmp_path) as project:
        yield lambda **options: Fleet(project, dsn, **options)


@pytest.mark.timeout(300)
def test_kills_recycles_and_a_broker_restart_lose_and_reorder_nothing(fleet, kafka):
    fleet = fleet(work="time.sleep(0.0003)")
    fleet.send(50_000)
    for _ in range(3):
        fleet.add()
    fleet.wait_for(3000)
    fleet.kill(fleet.workers[0])
    fleet.wait_working(fleet.add())
    fleet.stop(fleet.workers[0])
    fleet.wait_working(fleet.add())
    kafka.stop()
    assert fleet.progress() < 50_000
    kafka.start()
    fleet.wait_for(fleet.progress() + 2000)
    fleet.kill(fleet.workers[0])
    fleet.add()
    for count in range(fleet.progress(), 55_000, 5000):
        fleet.wait_for(count)
    wait_until(lambda: fleet.statistics().ready == 0, "the last commit")
    fleet.stop(*fleet.workers)
    tally = fleet.tally()
    assert (tally.lost, tally.out_of_order, fleet.statistics().failed) == (0, 0, 0)


def test_clean_recycles_repeat_nothing(fleet):
    fleet = fleet(work="time.sleep(0.0002)")
    fleet.send(12_000)
    recycles = 0

    def keep_three_running():
        nonlocal recycles
        for process in [each for each in fleet.workers if each.poll() is not None]:
            assert process.returncode == 0, fleet.log
            fleet.workers.remove(process)
            recycles += 1
        while len(fleet.workers) < 3:
            fleet.add("--limit", "1500")
        return fleet.progress() == fleet.sent

    wait_until(keep_three_running, "all messages")
    assert recycles >= 5
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)


def test_handlers_that_burn_the_cpu_past_the_session_timeout_are_not_evicted(fleet):
    burn = "until = time.perf_counter() + 0.002\n        while time.perf_counter() < until: pass"
    fleet = fleet(work=burn)
    fleet.send(3500)
    assert fleet.add("--until-empty").wait(100) == 0
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)
    assert fleet.log.count("Assigned partitions") == 1
    assert "WARNING" not in fleet.log


def test_sigterm_during_a_handler_that_outlasts_the_session_timeout_still_acks(fleet):
    fleet = fleet(work="open('started', 'w').write('yes'); await trio.sleep(5)")
    fleet.send(1)
    process = fleet.add()
    fleet.project.wait_for("started", "yes")
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert (fleet.progress(), fleet.statistics().ready) == (1, 0)
    assert "WARNING" not in fleet.log
