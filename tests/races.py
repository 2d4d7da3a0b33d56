"""Schedules, unique messages and replies among real processes: `nox -s races`."""

import random
import statistics
import subprocess
import sys
import time
from collections import Counter

import trio

from nexus_trio import AsyncProducer, Producer
from tests.support.fleet import Fleet, Job
from tests.support.long_runs import main, open_broker
from tests.support.processes import PATIENCE, wait_until

LEASE = 2

SCHEDULE = """
    @worker.schedule("* * * * * *")
    def tick(due):
        return Tick(int(due.timestamp()))
"""
# A message may be handled twice after a kill, so a second send shows as a second id.
TICKS = """
    @attrs.frozen
    class Tick:
        second: int

    @worker.handler
    async def note(tick: Tick, ctx: HandlerContext) -> None:
        with open("ticks", "a") as ticks:
            print(tick.second, ctx.envelope.message_id, file=ticks)
"""
RACER = """
    import random, sys
    from jobs import Job, worker

    numbers = list(range({values}))
    random.Random(int(sys.argv[1]) % 4).shuffle(numbers)  # four racers share each order
    with worker.producer(timeout=60) as producer:
        print("ready", flush=True)
        sys.stdin.read()
        print(sum(producer.send(Job(n), unique=n) is not None for n in numbers))
"""


def schedules(project, dsn, seconds):
    """One of four workers is killed every 2 s, and another recycles as often."""
    fleet, chance = Fleet(project, dsn), random.Random(0)
    project.write("jobs.py", project.read("jobs.py"), TICKS, SCHEDULE)
    steady = [fleet.add() for _ in range(3)]
    recycling = fleet.add("--time-limit", "2")
    project.wait_for("ticks", "\n")
    kills, recycles, ends = 0, 0, time.monotonic() + seconds
    while time.monotonic() < ends:
        time.sleep(chance.uniform(1, 2))
        time.sleep(1 - time.time() % 1 + chance.uniform(0, 0.005))  # as it sends
        fleet.kill(steady.pop(0))
        steady.append(fleet.add())
        kills += 1
        if recycling.poll() is not None:
            fleet.kill(recycling)
            recycling, recycles = fleet.add("--time-limit", "2"), recycles + 1
    last = int(time.time())
    time.sleep(3 * LEASE)
    for process in list(fleet.workers):
        fleet.kill(process)
    sends = Counter(int(line.split()[0]) for line in set(project.read("ticks").splitlines()))
    times = [sends[second] for second in range(min(sends), last + 1)]
    missed, repeated = times.count(0), sum(count > 1 for count in times)
    return not (missed or repeated), (
        f"{len(times)} due times through {kills} kills and {recycles} recycles: "
        f"{missed} missed, {repeated} sent twice"
    )


def unique(project, dsn, processes=16, values=1000):
    fleet = Fleet(project, dsn)
    project.write("racer.py", RACER.format(values=values))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [
        project.spawn([sys.executable, "racer.py", str(n)], **pipes) for n in range(processes)
    ]
    assert [each.stdout.readline() for each in racers] == ["ready\n"] * processes
    for each in racers:
        each.stdin.close()
    wins = [int(each.stdout.read()) for each in racers]
    queued = fleet.statistics().ready
    assert fleet.add("--until-empty").wait(PATIENCE) == 0
    return queued == sum(wins) == fleet.progress() == values, (
        f"{processes} processes race on {values:,} values: {queued:,} queued, "
        f"by {sum(map(bool, wins))} of them"
    )


def answering(project, dsn, work):
    fleet = Fleet(project, dsn, work=work, options="concurrency=20")
    project.write("jobs.py", project.read("jobs.py").rstrip() + "\n    return 2 * job.number\n")
    return fleet


def asks(project, dsn, count=1000):
    fleet, answers = answering(project, dsn, "await trio.sleep(0.1)"), {}
    victim, _ = fleet.add(), fleet.add()

    async def ask(producer, number):
        answers[number] = await producer.ask(Job(number), reply=int, timeout=PATIENCE)

    def kill():
        wait_until(lambda: fleet.progress() > 100 and victim.pid in dict(fleet.handled).values())
        fleet.kill(victim)
        return len(answers)

    async def ask_all():
        async with AsyncProducer(dsn) as producer, trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(ask, producer, number)
            return await trio.to_thread.run_sync(kill)

    before = trio.run(ask_all)
    right = sum(answer == 2 * number for number, answer in answers.items())
    return before < right == count, (
        f"{right:,} of {count:,} concurrent asks got their own reply, "
        f"{count - before} of them after a worker was killed"
    )


def lone_ask(project, dsn, count=300):
    answering(project, dsn, "pass").add()
    times = []
    with Producer(dsn) as producer:
        for number in range(count):
            began = time.perf_counter()
            assert producer.ask(Job(number), timeout=PATIENCE) == 2 * number
            times.append(1000 * (time.perf_counter() - began))
            time.sleep(0.005)  # so that the worker is idle again
    return True, f"a lone ask takes {statistics.median(times):.1f} ms at the median"


def races(name, seconds):
    results = []
    with open_broker(name) as (new_queue, _, folder):
        for trial, *arguments in [(schedules, seconds), (unique,), (asks,), (lone_ask,)]:
            with folder.subproject(trial.__name__) as project:
                passed, figures = trial(project, new_queue().dsn_with_lease(LEASE), *arguments)
            print(f"{name}: {figures}{'' if passed else ': FAILED'}", flush=True)
            results.append(passed)
    return all(results)


if __name__ == "__main__":
    main("races", races, ("sqlite", "postgresql", "redis"), seconds=60)
