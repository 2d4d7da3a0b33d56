"""Real workers on real brokers, killed and recycled again and again: `nox -s soak`."""

import argparse
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.brokers import Kafka, Rabbit, Redis, Sqlite
from tests.support.fleet import Fleet
from tests.support.kafka_server import KafkaServer
from tests.support.processes import Project, wait_until
from tests.support.rabbitmq_server import RabbitServer
from tests.support.redis_server import RedisServer

KINDS = {
    "sqlite": (Sqlite, None, 100),
    "redis": (Redis, RedisServer, 100),
    "rabbitmq": (Rabbit, RabbitServer, 100),
    "kafka": (Kafka, KafkaServer, 20),  # each death costs the group a session timeout
}


class Soak:
    """Four workers: one is left alone to show memory growth, one recycles, and two are killed."""

    def __init__(self, fleet, server, seed):
        self.fleet, self.server = fleet, server
        self.random = random.Random(seed)
        self.kills = self.recycles = self.restarts = 0
        self.survivor = fleet.add()
        self.recycler = None
        self.sizes = []

    def tend(self):
        """What a process manager does."""
        fleet = self.fleet
        assert self.survivor.poll() is None, fleet.log[-3000:]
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
        fleet, step = self.fleet, messages // kills
        restart_at = {kills // 3, 2 * kills // 3} if self.server else set()
        for round in range(kills):
            self.until(lambda: fleet.progress() >= fleet.sent - 2 * step, "the backlog to shrink")
            self.kill_one(step)
            if round in restart_at:
                self.restart_broker()
            self.sizes.append(psutil.Process(self.survivor.pid).memory_info().rss)
        self.drain()

    def kill_one(self, step):
        """Send in pieces, and kill a worker just after it has shown that it is working."""
        fleet, left, killed = self.fleet, step, False
        while left or not killed:
            piece = min(left, step // 4) if left else step // 10
            if killed:
                piece = left
            mark, left = len(fleet.handled), max(left - piece, 0)
            fleet.send(piece)
            deadline = time.monotonic() + 1
            while not killed and time.monotonic() < deadline:
                self.tend()
                fleet.progress()
                busy = {pid for _, pid in fleet.handled[mark:][-200:]}
                busy -= {self.survivor.pid, self.recycler.pid}
                if victims := [w for w in fleet.workers if w.pid in busy and w.poll() is None]:
                    fleet.kill(self.random.choice(victims))
                    self.kills, killed = self.kills + 1, True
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
            return not (counts.ready or counts.in_flight)

        while fleet.progress() < fleet.sent:
            before = fleet.progress()
            try:
                self.until(lambda: fleet.progress() > before, "more messages")  # noqa: B023
            except AssertionError:
                break  # the tally says what is missing
        self.until(empty, "the last acks")


def soak(name, messages, seed):
    kind, make_server, kills = KINDS[name]
    began = time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "broker").mkdir()
        server = make_server and stack.enter_context(make_server(folder / "broker"))
        broker = kind(server or folder / "broker")
        if name == "kafka":
            from confluent_kafka.admin import AdminClient, NewTopic

            admin = AdminClient({"bootstrap.servers": server.address, "log_level": 0})
            admin.create_topics([NewTopic(broker.topic, 6)])[broker.topic].result()
            del admin
        project = stack.enter_context(Project(folder))
        fleet = Fleet(
            project, broker.dsn_with_lease(2), keys=1000,
            work="await trio.lowlevel.checkpoint()", options="concurrency=8",
        )  # fmt: skip
        run = Soak(fleet, server, seed)
        run.run(messages, kills)
        tally, parked = fleet.tally(), fleet.statistics().failed
    early, late = run.sizes[len(run.sizes) // 4], run.sizes[-1]
    order = "promised" if kind.orders_keys_across_workers else "not promised"
    print(
        f"{name}: {fleet.sent:,} messages, {run.kills} kills, {run.recycles} recycles, "
        f"{run.restarts} broker restarts, {time.monotonic() - began:.0f} s\n"
        f"  lost {tally.lost - parked}, parked {parked}, repeated {tally.repeated:,}, "
        f"out of order {tally.out_of_order:,} (order across workers is {order})\n"
        f"  the worker that was left alone: {early / 2**20:.1f} MiB after a quarter, "
        f"{late / 2**20:.1f} MiB at the end",
        flush=True,
    )
    return not tally.lost and not (kind.orders_keys_across_workers and tally.out_of_order)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="nox -s soak --")
    parser.add_argument("brokers", nargs="*", metavar="BROKER", help=f"any of: {', '.join(KINDS)}")
    parser.add_argument("--messages", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.brokers) - set(KINDS):
        parser.error(f"no such broker: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that all it started is stopped
    passed = [soak(name, arguments.messages, arguments.seed) for name in arguments.brokers or KINDS]
    sys.exit(not all(passed))
