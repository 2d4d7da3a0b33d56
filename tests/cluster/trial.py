"""One trial: workers and a sender keep going while a cluster suffers each of its faults."""

import math
import time
from collections.abc import Callable, Sequence

import attrs
import trio

from nexus_trio import JsonSerializer, TransportError, open_transport
from tests.support.fleet import Fleet, Job

KEYS = 500
WORKERS = 3
GOAL_SECONDS = 30
WAVE_SECONDS = 2
PATIENCE = 180


@attrs.frozen
class Fault:
    name: str
    strike: Callable[[], object]
    #: Returns once the cluster is whole again.
    heal: Callable[[], object] = lambda: None


@attrs.frozen
class Cluster:
    dsn: str
    faults: Sequence[Fault] = attrs.field(converter=list)
    #: Order across workers is promised.
    keeps_order: bool = True
    #: How long the servers may keep the messages that a failed node had. New ones must flow sooner.
    backlog_seconds: float = GOAL_SECONDS


@attrs.frozen
class Pause:
    """Seconds from a fault until new messages are handled, and until all older ones are too."""

    new: float
    backlog: float


class Trial:
    def __init__(self, fleet, transport):
        self.fleet, self.transport = fleet, transport

    async def send_wave(self):
        """One message to each key, sent again until the broker confirms it, as an app would."""
        fleet = self.fleet
        jobs = [Job(number) for number in range(fleet.sent, fleet.sent + KEYS)]
        while True:
            try:
                await self.transport.send_many(jobs, key=lambda job: job.number % KEYS)
            except TransportError:
                await trio.sleep(0.5)
            else:
                fleet.sent += KEYS
                return

    def progress(self):
        for process in self.fleet.workers:
            assert process.poll() is None, f"a worker ended:\n{self.fleet.log[-3000:]}"
        return self.fleet.progress()

    async def wait_handled(self, count):
        while self.progress() < count:
            await trio.sleep(0.02)

    async def wait_flowing(self):
        """Until a whole new wave is handled. A failed node may yet be given a part of the first."""
        fleet, waves = self.fleet, []
        while True:
            await self.send_wave()
            waves.append(range(fleet.sent - KEYS, fleet.sent))
            with trio.move_on_after(WAVE_SECONDS):
                while not (self.progress() and any(map(fleet.has_handled, waves))):
                    await trio.sleep(0.02)
                return

    async def recovery(self, began):
        new = backlog = math.inf
        with trio.move_on_after(PATIENCE):
            await self.wait_flowing()
            new = time.monotonic() - began
            await self.wait_handled(self.fleet.sent)
            backlog = time.monotonic() - began
        return Pause(new, backlog)

    async def suffer(self, fault, waves):
        """Strike while messages are sent, queued and handled. Gives the longer of two pauses."""
        fleet = self.fleet
        with trio.fail_after(PATIENCE):
            for _ in range(waves - 3):
                await self.send_wave()
            await self.wait_handled(fleet.sent - KEYS)
        began = time.monotonic()
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = PATIENCE
            nursery.start_soon(self.send_wave)
            await trio.to_thread.run_sync(fault.strike)
        pause = await self.recovery(began)
        await trio.to_thread.run_sync(fault.heal)
        return _longest([pause, await self.recovery(time.monotonic())])


def _longest(pauses):
    return Pause(max(each.new for each in pauses), max(each.backlog for each in pauses))


async def _run(fleet, faults, messages):
    async with open_transport(fleet.dsn, JsonSerializer(Job)) as transport:
        trial, pauses = Trial(fleet, transport), []
        await trial.send_wave()
        for _ in range(WORKERS):
            fleet.add()
        waves = max(5, math.ceil(messages / KEYS / len(faults)))
        for fault in faults:
            pauses.append(pause := await trial.suffer(fault, waves))
            print(
                f"  {fault.name}: resumed after {pause.new:.1f} s, "
                f"caught up after {pause.backlog:.1f} s",
                flush=True,
            )
            if pause.new > GOAL_SECONDS or pause.backlog == math.inf:
                print(fleet.log[-3000:])
            if pause.backlog == math.inf:
                break
        return pauses


def run(name, cluster, project, messages):
    print(f"{name}:", flush=True)
    fleet = Fleet(
        project, cluster.dsn, keys=KEYS, work="await trio.sleep(0.005)", options="concurrency=8"
    )
    longest = _longest(trio.run(_run, fleet, cluster.faults, messages))
    tally, parked = fleet.tally(), fleet.statistics().failed
    order = "promised" if cluster.keeps_order else "not promised"
    print(
        f"  {fleet.sent:,} messages: lost {tally.lost - parked}, parked {parked}, "
        f"repeated {tally.repeated:,}, out of order {tally.out_of_order:,} "
        f"(order across workers is {order}), longest pause {longest.new:.1f} s",
        flush=True,
    )
    disordered = cluster.keeps_order and tally.out_of_order
    slow = longest.new > GOAL_SECONDS or longest.backlog > cluster.backlog_seconds
    return not (tally.lost or disordered or slow)
