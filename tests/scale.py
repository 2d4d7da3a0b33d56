"""Waiting, crashes and backlogs at full size, on real brokers: `nox -s scale`."""

import json
import statistics
import time

from tests.backlog import on_call
from tests.support.fleet import Fleet, Job
from tests.support.long_runs import main, open_broker
from tests.support.processes import peak_mib

HEALTHY = 50_000
ROUNDS = 5
#: A job with a negative number waits for a day. Each call for one adds a byte to a file.
WAIT_A_DAY = "job.number < 0 and fail(RetryAfter(86_400))"
KILLERS = [40, 41, 1500, 2990]


def fleet_in(project, folder, dsn, **options):
    return Fleet(project.subproject(folder), dsn, keys=None, **options)


def rate(fleet):
    """Of one new worker, from its first message to its last; and that worker's peak memory."""
    done = fleet.progress()
    fleet.send(HEALTHY)
    worker = fleet.add()
    fleet.wait_for(done + 1)
    began, first = time.monotonic(), fleet.progress()
    fleet.wait_for(fleet.sent)
    found = (fleet.sent - first) / (time.monotonic() - began), peak_mib(worker)
    fleet.stop(worker)
    return found


def waiting_retries(broker, control, project, count):
    """`control` is a queue like `broker`, on which nothing waits."""
    fleet = fleet_in(project, "waiting", broker.dsn_with_lease(2), work=WAIT_A_DAY)
    usual = fleet_in(project, "usual", control.dsn_with_lease(2), work=WAIT_A_DAY)
    for first in range(0, count, 50_000):
        jobs = [Job(-1 - number) for number in range(first, min(first + 50_000, count))]
        fleet.call(lambda transport, jobs=jobs: transport.send_many(jobs))
    worker = fleet.add()
    while fleet.statistics().delayed < count:
        assert worker.poll() is None, fleet.log
        time.sleep(1)
    peaks = [peak_mib(worker)]
    fleet.stop(worker)

    ratios = []
    for _ in range(ROUNDS):
        (found, peak), (wanted, _) = rate(fleet), rate(usual)
        ratios.append(found / wanted)
        peaks.append(peak)
    for life in range(25):
        fleet.send(2000)
        worker = fleet.add("--limit", "2000")
        if life % 5 == 2:
            fleet.wait_for(fleet.progress() + 1)
            fleet.kill(worker)
        else:
            assert worker.wait(60) == 0, fleet.log
    worker = fleet.add()
    fleet.wait_for(fleet.sent)
    fleet.stop(worker)

    early, left = len(fleet.project.read("failed")) - count, fleet.statistics().delayed
    ratio = statistics.median(ratios)
    print(
        f"  {count:,} waiting retries: healthy messages at {ratio:.0%} of the usual rate, "
        f"{max(peaks):.0f} MiB at most; after 20 recycles and 5 kills {early} had run early "
        f"and {left:,} were waiting",
        flush=True,
    )
    return ratio >= 0.8 and max(peaks) < 120 and (early, left) == (0, count)


def recovery(broker, project):
    """The only worker is killed. The next has 100 slots for calls of a second."""
    work = "print(job.number, time.time(), file=open('began', 'a')); await trio.sleep(1)"
    fleet = fleet_in(
        project, "recovery", broker.dsn_with_lease(2), work=work, options="concurrency=100"
    )
    fleet.send(3000)
    first = fleet.add()
    fleet.wait_for(450)
    fleet.kill(first)
    fleet.progress()
    killed_at, finished = time.time(), {number for number, _ in fleet.handled}
    second = fleet.add()
    fleet.wait_for(2000)
    fleet.stop(second)

    lines = fleet.project.read("began").splitlines()
    calls = [(int(number), float(at)) for number, at in map(str.split, lines)]
    cut_off = {number for number, at in calls if at < killed_at} - finished
    returned = min(at for number, at in calls if at > killed_at and number in cut_off)
    rates = [sum(s <= at - returned < s + 1 for _, at in calls) for s in range(8)]
    print(f"  calls begun in each second after a dead worker's messages returned: {rates}")
    return min(rates[5:]) > 80


def killers(broker, project):
    work = f"await trio.sleep(0.1); job.number in {KILLERS} and os.kill(os.getpid(), 9)"
    fleet = fleet_in(
        project, "killers", broker.dsn_with_lease(1), work=work, options="concurrency=100"
    )
    fleet.send(3000)
    deaths = 0
    while (worker := fleet.add("--until-empty")).wait(300):
        assert worker.returncode == -9, fleet.log
        deaths += 1
    failed = fleet.call(lambda transport: transport.list_failed())
    parked = sorted(json.loads(each.body)["number"] for each in failed)
    print(f"  killers {KILLERS}: parked {parked}, handled {fleet.progress():,}, {deaths} deaths")
    return (parked, fleet.progress()) == (KILLERS, 3000 - len(KILLERS))


def scale(name, retries, queued):
    """No `retries` leaves out the trials with workers, and no `queued` those of the commands."""
    print(f"{name}:", flush=True)
    passed = []
    with open_broker(name) as (new_queue, _, project):
        if retries:
            passed += [recovery(new_queue(), project), killers(new_queue(), project)]
        if retries and (broker := new_queue()).defers:
            count = retries // 10 if name == "rabbitmq" else retries
            passed.append(waiting_retries(broker, new_queue(), project, count))
    if queued and name != "rabbitmq":  # it cannot list messages
        for keys in (None,) if name == "kafka" else (None, 100):
            with open_broker(name) as (new_queue, _, project):
                passed.append(on_call(new_queue(), project, queued, keys))
    return all(passed)


if __name__ == "__main__":
    main("scale", scale, retries=1_000_000, queued=1_000_000)
