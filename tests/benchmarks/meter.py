"""The part of a benchmark that runs inside the contender's process."""

import itertools
import json
import os
import statistics
import threading
import time

import psutil

NOTE = "x" * 168  # makes an order about 200 bytes of JSON
WAIT = 0.005  # as for a quick query


def order(number):
    return {"order_id": number, "note": NOTE}


_attempts = itertools.count(1)


def fail_one_in_ten():
    if next(_attempts) % 10 == 0:
        raise ConnectionError("the warehouse is not answering")


class Meter:
    """Times from the first message to the last, so that nobody's start-up counts."""

    def __init__(self, *, exit_when_done=False):
        self.count = int(os.environ.get("BENCH_COUNT", "0"))
        self.seen = 0
        self.exit_when_done = exit_when_done
        self._lock = threading.Lock()

    def tick(self, messages=1):
        if not self.seen:
            self.first = messages
            self.started = time.perf_counter(), time.process_time()
        self.seen += messages
        if self.seen >= self.count > self.seen - messages:
            timed = self.seen - self.first
            report(
                rate=timed / (time.perf_counter() - self.started[0]),
                cpu_us=(time.process_time() - self.started[1]) / timed * 1e6,
                rss_mib=peak_rss() / 2**20,
            )
            if self.exit_when_done:
                os._exit(0)

    def tick_in_thread(self):
        with self._lock:
            self.tick()

    @property
    def done(self):
        return self.seen >= self.count


class Tenths:
    """Compares the rate over the last tenth of the messages with that over the first."""

    def __init__(self):
        self.tenth = int(os.environ.get("BENCH_COUNT", "0")) // 10
        self.seen = 0
        self.times = []

    def tick(self):
        self.seen += 1
        if self.seen == 1 or self.seen % self.tenth == 0:
            self.times.append(time.perf_counter())
            if len(self.times) == 11:
                first, last = (self.tenth / (self.times[n + 1] - self.times[n]) for n in (0, 9))
                report(first_tenth=first, last_tenth=last, last_to_first=last / first)


class Stopwatch:
    """For orders whose note starts with the time of their sending. The first ones warm up."""

    WARM_UP = 50

    def __init__(self):
        self.count = int(os.environ.get("BENCH_COUNT", "0"))
        self.delays = []

    def arrived(self, note):
        self.delays.append(time.monotonic() - float(note.split()[0]))
        if len(self.delays) == 1:
            open("consuming", "w").close()
        elif len(self.delays) == self.count + self.WARM_UP:
            cuts = statistics.quantiles(self.delays[self.WARM_UP :], n=100)
            report(median_ms=cuts[49] * 1000, p99_ms=cuts[98] * 1000)
            os._exit(0)


def report(**figures):
    with open(os.environ["BENCH_RESULT"], "w") as file:
        json.dump(figures, file)


def peak_rss():
    if not psutil.LINUX:
        return psutil.Process().memory_info().rss
    # getrusage would report the parent's peak, which a child inherits.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
