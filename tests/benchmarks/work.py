"""Work like users', on Redis: once on loopback, and once through a proxy that adds 2 ms."""

import math
import time
from functools import partial

import attrs
from redis import Redis

from tests.support.proxy import Proxy

from . import ours
from .brokers import open_brokers
from .harness import Ceiling, Comparison, Contender, Floor, Goal, Trial
from .meter import WAIT

APP = "tests.benchmarks.work_app:worker"
QUEUE = "orders"
ROUND_TRIP = 0.002
FAR = ", 2 ms away"
#: How many messages are timed, on loopback and 2 ms away. Each trial takes a few seconds.
COUNTS = {
    ours.PLAIN: (30_000, 30_000),
    "Celery": (1500, 300),
    "Dramatiq": (4000, 4000),
    "FastStream": (4000, 4000),
    "taskiq": (4000, 4000),
}


@attrs.frozen
class Work:
    name: str
    handler: str
    #: For each contender, on loopback and 2 ms away. A peer has the one at which it is fastest,
    #: and Celery has a pool.
    concurrency: dict

    def allowed(self, far):
        """The rate of a worker that spends no time but in its handler's waits."""
        wait = {"wait": WAIT, "send_on": ROUND_TRIP * far}.get(self.handler)
        return self.concurrency[ours.PLAIN][far] / wait if wait else math.inf


WORKS = [
    Work("Waits 5 ms", "wait", {
        ours.PLAIN: (200, 200), "Celery": ("threads", "gevent"), "Dramatiq": (50, 50),
        "FastStream": (50, 50), "taskiq": (50, 50),
    }),
    Work("A def handler", "plain", {
        ours.PLAIN: (1, 1), "Celery": ("solo", "threads"), "Dramatiq": (1, 20),
        "FastStream": (1, 20), "taskiq": (50, 20),
    }),
    Work("Sends one on", "send_on", {
        ours.PLAIN: (100, 100), "Celery": ("solo", "gevent"), "Dramatiq": (1, 20),
        "FastStream": (20, 20), "taskiq": (50, 50),
    }),
    Work("10% fail", "fail_some", {  # FastStream has no retries
        ours.PLAIN: (1, 1), "Celery": ("solo", "threads"), "Dramatiq": (1, 20), "taskiq": (50, 20),
    }),
]  # fmt: skip


@attrs.frozen
class AheadOfPeers:
    """Five times the fastest peer, or 80% of the rate that the waits allow."""

    ours: str
    peers: list
    allowed: float

    @property
    def needs(self):
        return {self.ours, *self.peers}

    def judge(self, medians):
        fastest = max(self.peers, key=lambda peer: medians[peer]["rate"])
        if 5 * medians[fastest]["rate"] <= 0.8 * self.allowed:
            return Goal(self.ours, fastest, 5).judge(medians)
        share = medians[self.ours]["rate"] / self.allowed
        return f"{self.ours} / what its waits allow", share, "≥ 0.8", share >= 0.8


@attrs.frozen
class ProxyKeepsUp:
    """A proxy that needed a whole core would be what the trial measured."""

    needs: set

    def judge(self, medians):
        busiest = max(self.needs, key=lambda name: medians[name]["proxy_percent"])
        return Ceiling(busiest, "proxy_percent", 80).judge(medians)


class Backlogs:
    """Each contender sends its messages once. Later trials get a copy, which is far quicker."""

    def __init__(self, broker, client):
        self._broker, self._client, self._dumps = broker, client, {}

    def restore(self, name, folder):
        client = self._client
        if name not in self._dumps:
            client.flushall()
            # With some to spare, the clock stops before a worker has only retries to wait for.
            trial = Trial(folder, max(COUNTS[name]) * 5 // 4)
            if name == ours.PLAIN:
                ours.send(trial, self._broker(QUEUE))
            else:
                trial.call(f"peer_{name.lower()}:fill_redis", self._broker.server.port, QUEUE)
            self._dumps[name] = {key: client.dump(key) for key in client.scan_iter()}
        client.flushall()
        for key, dump in self._dumps[name].items():
            client.restore(key, 0, dump)


def consume(trial, name, port, handler, concurrency):
    if name != ours.PLAIN:
        return trial.call(f"peer_{name.lower()}:redis", port, QUEUE, handler, concurrency)
    return trial.nexus_trio(
        "consume", APP, BENCH_WORK=handler, BENCH_CONCURRENCY=concurrency,
        BENCH_DSN=f"redis://127.0.0.1:{port}/{QUEUE}/bench",
        BENCH_ONWARD=f"redis://127.0.0.1:{port}/onward/bench",
    )  # fmt: skip


def measure(backlogs, port, name, work, far, trial):
    backlogs.restore(name, trial.folder)
    arguments = work.handler, work.concurrency[name][far]
    if not far:
        return consume(trial, name, port, *arguments)
    with Proxy(port, delay=ROUND_TRIP / 2) as proxy:
        began = time.process_time()  # this process does nothing else meanwhile
        figures = consume(trial, name, proxy.port, *arguments)
        each = (time.process_time() - began) / trial.count
    return {**figures, "proxy_percent": each * figures["rate"] * 100}


def comparisons():
    with (
        open_brokers("Redis") as brokers,
        Redis("127.0.0.1", port := brokers["Redis"].server.port) as client,
    ):
        backlogs, contenders, goals = Backlogs(brokers["Redis"], client), [], []
        for work in WORKS:
            for far in (False, True):
                titles = {name: f"{work.name}{FAR * far}: {name}" for name in work.concurrency}
                contenders += [
                    Contender(
                        title, COUNTS[name][far], partial(measure, backlogs, port, name, work, far)
                    )
                    for name, title in titles.items()
                ]
                own, *peers = titles.values()
                goals.append(AheadOfPeers(own, peers, work.allowed(far)))
        goals.append(Floor(f"Sends one on{FAR}: {ours.PLAIN}", "rate", 10_000))
        goals.append(ProxyKeepsUp({each.name for each in contenders if FAR in each.name}))
        yield Comparison("Work like users'", contenders, goals, grid=True)
