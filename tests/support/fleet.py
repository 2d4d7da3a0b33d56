"""Real worker processes on one queue, and a record of what they handled."""

import signal
import subprocess
from collections import Counter

import attrs
import trio

from nexus_trio import JsonSerializer, open_transport

from .processes import wait_until

APP = """
    import os, time
    import attrs, trio
    from nexus_trio import HandlerContext, RetryAfter, RetryPolicy, Worker

    @attrs.frozen
    class Job:
        number: int
        note: str = ""

    worker = Worker({dsn!r})
    record = os.open("handled", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    failures = os.open("failed", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def fail(error):
        os.write(failures, b".")
        raise error

    @worker.handler({options})
    async def work(job: Job, ctx: HandlerContext) -> None:
        {work}
        os.write(record, b"%d %d\\n" % (job.number, os.getpid()))
"""


@attrs.frozen
class Job:
    number: int


@attrs.frozen
class Tally:
    lost: int
    repeated: int
    #: First deliveries that came after a later message of their key.
    out_of_order: int


class Fleet:
    """`work` is a statement that the handler runs before it records its message.

    `options` are those of `@worker.handler`, as source text.
    """

    def __init__(self, project, dsn, *, keys=100, work="pass", options=""):
        self.project, self.dsn, self.keys = project, dsn, keys
        self.sent = 0
        self.workers = []
        self.handled = []  # (number, process id), in the order of handling
        self._seen = set()
        self._read = 0
        project.write("jobs.py", APP.format(dsn=dsn, work=work, options=options))
        (project.folder / "handled").touch()

    def call(self, job):
        async def connected():
            async with open_transport(self.dsn, JsonSerializer(Job)) as transport:
                return await job(transport)

        return trio.run(connected)

    def send(self, count):
        jobs = [Job(number) for number in range(self.sent, self.sent + count)]
        key = (lambda job: job.number % self.keys) if self.keys else None
        self.call(lambda transport: transport.send_many(jobs, key=key))
        self.sent += count

    def statistics(self):
        return self.call(lambda transport: transport.statistics())

    def add(self, *options):
        with open(self.project.folder / "log", "ab") as log:
            process = self.project.start(
                "consume", "jobs:worker", *options, stdout=subprocess.DEVNULL, stderr=log
            )
        self.workers.append(process)
        return process

    def kill(self, process):
        process.kill()
        process.wait()
        self.workers.remove(process)

    def stop(self, *processes):
        for process in processes:
            process.send_signal(signal.SIGTERM)
        for process in processes:
            assert process.wait(60) == 0, self.log
            self.workers.remove(process)

    @property
    def log(self):
        return self.project.read("log")

    def progress(self):
        """How many different messages have been handled."""
        with open(self.project.folder / "handled", "rb") as record:
            record.seek(self._read)
            data = record.read().rpartition(b"\n")[0]
        self._read += len(data) + bool(data)
        for line in data.splitlines():
            number, pid = map(int, line.split())
            self.handled.append((number, pid))
            self._seen.add(number)
        return len(self._seen)

    def has_handled(self, numbers):
        """As of the last `progress`."""
        return self._seen.issuperset(numbers)

    def wait_for(self, count):
        wait_until(lambda: self.progress() >= min(count, self.sent), f"{count} messages")

    def wait_working(self, process):
        """Until `process` has handled a message since this call began, or none is left."""
        start = len(self.handled)

        def working():
            done = self.progress() == self.sent
            return done or any(pid == process.pid for _, pid in self.handled[start:])

        wait_until(working, "a worker to get messages")

    def tally(self):
        self.progress()
        counts, highest, out_of_order = Counter(), {}, 0
        for number, _ in self.handled:
            counts[number] += 1
            if counts[number] == 1 and self.keys:
                key = number % self.keys
                out_of_order += number < highest.get(key, -1)
                highest[key] = max(number, highest.get(key, -1))
        return Tally(self.sent - len(counts), len(self.handled) - len(counts), out_of_order)
