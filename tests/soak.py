"""Real workers on real brokers, killed, frozen and recycled again and again: `nox -s soak`."""

import random
import signal
import time

import psutil

from tests.support.fleet import Fleet
from tests.support.long_runs import main, open_broker
from tests.support.processes import wait_until

LEASE = 2
FREEZE_SECONDS = 3 * LEASE


class Soak:
    """Four workers: one is left alone to show memory growth, one recycles, and two suffer."""

    def __init__(self, fleet, server, seed):
        self.fleet, self.server = fleet, server
        self.random = random.Random(seed)
        self.kills = self.freezes = self.recycles = self.restarts = 0
        self.frozen = {}  # when each is to go on
        self.survivor = fleet.add()
        self.recycler = None
        self.sizes = []

    def tend(self):
        """What a process manager does."""
        fleet = self.fleet
        assert self.survivor.poll() is None, fleet.log[-3000:]
        for process in [each for each, at in self.frozen.items() if at < time.monotonic()]:
            process.send_signal(signal.SIGCONT)
            del self.frozen[process]
        for process in [each for each in fleet.workers if each.poll() is not None]:
            assert process.returncode == 0, fleet.log[-3000:]
            fleet.workers.remove(process)
            self.recycles += 1
        if self.recycler not in fleet.workers:
            self.recycler = fleet.add("--limit", str(self.random.randint(100, 1000)))
        while len(fleet.workers) < 4:
            fleet.add()

    def until(self, condition, what):
        wait_until(lambda: self.tend() or condition(), what)

    def run(self, messages, kills):
        """After every five kills comes a freeze."""
        fleet, rounds = self.fleet, kills * 6 // 5
        step = -(-messages // rounds)
        restart_at = {rounds // 3, 2 * rounds // 3} if self.server else set()
        for round in range(rounds):
            self.until(lambda: fleet.progress() >= fleet.sent - 2 * step, "the backlog to shrink")
            self.strike(step, self.freeze if round % 6 == 3 else self.kill)
            if round in restart_at:
                self.restart_broker()
            self.sizes.append(psutil.Process(self.survivor.pid).memory_info().rss)
        self.drain()

    def kill(self, process):
        self.fleet.kill(process)
        self.kills += 1

    def freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        self.frozen[process] = time.monotonic() + FREEZE_SECONDS
        self.freezes += 1

    def strike(self, step, fault):
        """Send in pieces, and strike a worker just after it has shown that it is working."""
        fleet, left, struck = self.fleet, step, False
        while left or not struck:
            piece = min(left, step // 4) if left else step // 10
            if struck:
                piece = left
            mark, left = len(fleet.handled), max(left - piece, 0)
            fleet.send(piece)
            deadline = time.monotonic() + 1
            while not struck and time.monotonic() < deadline:
                self.tend()
                fleet.progress()
                busy = {pid for _, pid in fleet.handled[mark:][-200:]}
                busy -= {self.survivor.pid, self.recycler.pid, *(p.pid for p in self.frozen)}
                if victims := [w for w in fleet.workers if w.pid in busy and w.poll() is None]:
                    fault(self.random.choice(victims))
                    struck = True
                time.sleep(0.005)

    def restart_broker(self):
        """Workers that are still starting would rightly exit 1, so none is started meanwhile."""
        fleet = self.fleet
        self.server.kill()
        self.server.start()
        self.restarts += 1
        for process in [each for each in fleet.workers if each.poll() == 1]:
            fleet.workers.remove(process)

    def drain(self):
        fleet = self.fleet

        def empty():
            counts = fleet.statistics()
            return not (counts.ready or counts.in_flight or self.frozen)

        while fleet.progress() < fleet.sent:
            before = fleet.progress()
            try:
                self.until(lambda: fleet.progress() > before, "more messages")  # noqa: B023
            except AssertionError:
                break  # the tally says what is missing
        self.until(empty, "the last acks")


def soak(name, messages, seed):
    began = time.monotonic()
    with open_broker(name) as (new_queue, server, project):
        broker = new_queue()
        fleet = Fleet(
            project, broker.dsn_with_lease(LEASE), keys=1000,
            work="await trio.lowlevel.checkpoint()", options="concurrency=8",
        )  # fmt: skip
        run = Soak(fleet, server, seed)
        # On Kafka, each death costs the group a session timeout.
        run.run(messages, kills=20 if name == "kafka" else 100)
        tally, parked = fleet.tally(), fleet.statistics().failed
    early, late = run.sizes[len(run.sizes) // 4], run.sizes[-1]
    order = "promised" if broker.orders_keys_across_workers else "not promised"
    print(
        f"{name}: {fleet.sent:,} messages, {run.kills} kills, {run.freezes} freezes, "
        f"{run.recycles} recycles, {run.restarts} broker restarts, "
        f"{time.monotonic() - began:.0f} s\n"
        f"  lost {tally.lost - parked}, parked {parked}, repeated {tally.repeated:,}, "
        f"out of order {tally.out_of_order:,} (order across workers is {order})\n"
        f"  the worker that was left alone: {early / 2**20:.1f} MiB after a quarter, "
        f"{late / 2**20:.1f} MiB at the end",
        flush=True,
    )
    return not tally.lost and not (broker.orders_keys_across_workers and tally.out_of_order)


if __name__ == "__main__":
    main("soak", soak, messages=200_000, seed=0)
