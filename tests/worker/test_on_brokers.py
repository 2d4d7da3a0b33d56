"""Worker processes on every durable broker."""

import json
import signal
from collections import Counter
from itertools import pairwise

import pytest

from nexus_trio import TransportStatistics
from tests.support.brokers import BROKERS
from tests.support.fleet import Fleet, Tally
from tests.support.processes import Project, wait_until

DURABLE = [kind for kind in BROKERS if not kind.virtual_time]


@pytest.fixture(params=DURABLE, ids=lambda kind: kind.__name__.lower())
def broker(request):
    return request.param(request.getfixturevalue(request.param.fixture))


@pytest.fixture
def fleet(broker, tmp_path):
    with Project(tmp_path) as project:
        yield lambda lease=1, **options: Fleet(project, broker.dsn_with_lease(lease), **options)


def test_a_message_that_kills_the_process_is_parked_and_its_neighbours_are_handled(fleet):
    fleet = fleet(
        work="await trio.sleep(0.01); job.number == 13 and os.kill(os.getpid(), 9)",
        options="concurrency=8, retry=RetryPolicy(max_retries=1)",
        keys=5,
    )
    fleet.send(30)
    exits = []
    while 0 not in exits and len(exits) < 10:
        exits.append(fleet.add("--until-empty").wait(60))

    assert exits == [-9, -9, -9, -9, 0]  # with less company each time, and at last alone
    [parked] = fleet.call(lambda transport: transport.list_failed())
    assert (json.loads(parked.body), parked.attempts) == ({"number": 13}, 2)
    assert "the process died" in parked.error
    assert fleet.progress() == 29


def test_a_retry_holds_up_its_own_key_and_no_other(fleet):
    fleet = fleet(
        work="assert job.number != 0 or ctx.attempt > 1",
        options="concurrency=4, retry=RetryPolicy(delay=3)",
        keys=2,
        lease=10,
    )
    fleet.send(3)  # A1, B1, A2
    assert fleet.add("--until-empty").wait(60) == 0
    fleet.progress()
    assert [number for number, _ in fleet.handled] == [1, 0, 2]


def test_attempts_and_waits_survive_recycles(fleet):
    fleet = fleet(
        work="print(time.time(), file=open('times', 'a'), flush=True); "
        "raise ValueError(ctx.attempt)",
        options="retry=RetryPolicy(2, delay=3, multiplier=1, jitter=0)",
    )
    fleet.send(1)
    for _ in range(3):
        assert fleet.add("--failure-limit", "1").wait(60) == 0
    times = map(float, fleet.project.read("times").split())
    assert [later - earlier >= 3 for earlier, later in pairwise(times)] == [True, True]
    [parked] = fleet.call(lambda transport: transport.list_failed())
    assert (parked.error, parked.attempts) == ("ValueError: 3", 3)


def test_slow_workers_split_the_work_and_outlast_their_leases(broker, fleet):
    if not broker.shares_work:
        pytest.skip("this broker splits by partition")
    fleet = fleet(work="await trio.sleep(2.5)", keys=None, lease=2)
    fleet.add(), fleet.add()
    wait_until(lambda: fleet.log.count("Consuming") == 2, "both workers")
    fleet.send(8)
    fleet.wait_for(8)
    fleet.stop(*fleet.workers)
    assert fleet.tally() == Tally(lost=0, repeated=0, out_of_order=0)
    assert sorted(Counter(pid for _, pid in fleet.handled).values()) in ([4, 4], [3, 5])


def test_keys_stay_in_order_across_concurrent_processes_and_crashes(broker, fleet):
    if not broker.orders_keys_across_workers:
        pytest.skip("this broker orders keys within one worker")
    fleet = fleet(work="await trio.sleep(job.number % 7 / 2000)", options="concurrency=8", keys=20)
    fleet.send(2000)
    fleet.add(), fleet.add()
    for _ in range(2):
        fleet.wait_for(fleet.progress() + 300)
        fleet.kill(next(w for w in fleet.workers if w.pid == fleet.handled[-1][1]))
        fleet.add()
    fleet.wait_for(2000)
    tally = fleet.tally()
    assert (tally.lost, tally.out_of_order) == (0, 0)


def test_a_worker_that_was_frozen_past_its_lease_starts_nothing_that_it_held(fleet):
    fleet = fleet(work="await trio.sleep(0.01)", keys=None)
    fleet.send(400)
    frozen = fleet.add()
    fleet.wait_for(150)  # by now it holds about a second of work
    frozen.send_signal(signal.SIGSTOP)
    fleet.add()
    fleet.wait_for(400)
    wait_until(lambda: fleet.statistics() == TransportStatistics(0, 0, 0, 0), "the last acks")
    fleet.stop(fleet.workers[-1])
    fleet.progress()
    before = len(fleet.handled)

    frozen.send_signal(signal.SIGCONT)
    fleet.send(5)
    fleet.wait_for(405)
    old = [number for number, _ in fleet.handled[before:] if number < 400]
    assert len(old) <= 1  # the call that it was in the middle of


def test_the_messages_of_a_killed_worker_run_at_full_concurrency(fleet):
    fleet = fleet(
        work="print(file=open('began', 'a'), flush=True); await trio.sleep(1000)",
        options="concurrency=100",
        keys=None,
    )
    fleet.send(100)
    for life in (1, 2):
        worker = fleet.add()
        wait_until(lambda: len(fleet.project.read("began")) == 100 * life, "100 calls at once")  # noqa: B023
        fleet.kill(worker)
