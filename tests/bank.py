"""examples/bank, while its processes are killed and its servers restarted: `nox -s bank`."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import attrs
import trio

from nexus_trio import JsonSerializer, open_transport
from tests.support.long_runs import main, open_broker
from tests.support.postgresql_server import PostgresqlServer
from tests.support.processes import COMMAND, PATIENCE

EXAMPLE = Path(__file__).parents[1] / "examples/bank"
LEASE = 2
ACCOUNTS = 1000
#: The transfers in one transaction of a teller.
LINE = 50
COMMANDS = {
    "worker": [*COMMAND, "consume", "bank:worker"],
    "teller": [sys.executable, "teller.py"],
}
STAFF = ["worker", "worker", "worker", "teller", "teller"]

AUDIT = """
WITH booked AS (SELECT transfer AS id, count(*) AS times FROM bookings GROUP BY 1),
filed AS (SELECT transfer AS id, count(*) AS copies FROM receipts GROUP BY 1),
owed AS (
    SELECT id, sum(cents) AS cents FROM (
        SELECT payee AS id, cents FROM transfers UNION ALL SELECT payer, -cents FROM transfers
    ) AS changes GROUP BY id
)
SELECT count(cents),
    count(*) FILTER (WHERE times IS NULL),
    count(*) FILTER (WHERE times > 1),
    count(*) FILTER (WHERE cents IS NULL),
    count(*) FILTER (WHERE copies IS NULL),
    count(*) FILTER (WHERE copies > 1),
    (SELECT count(*) FROM accounts FULL JOIN owed USING (id) WHERE balance IS DISTINCT FROM cents)
FROM transfers FULL JOIN booked USING (id) FULL JOIN filed USING (id)"""


@attrs.frozen
class Audit:
    committed: int
    not_applied: int = 0
    applied_again: int = 0
    applied_but_rolled_back: int = 0
    without_receipt: int = 0
    with_several_receipts: int = 0
    wrong_balances: int = 0


class Clerk:
    """A worker or a teller. Each prints a line when one of its transactions has ended."""

    def __init__(self, role, project, number):
        self.role, self._output = role, project.folder / f"{role}-{number}"
        self.lines_given = 0
        with open(self._output, "wb") as output, open(project.folder / "log", "ab") as log:
            self.process = project.spawn(
                COMMANDS[role], stdin=subprocess.PIPE, stdout=output, stderr=log, bufsize=0
            )
        if role == "teller":
            self.give([])  # its answer shows that it has started

    def lines(self):
        return self._output.read_text().splitlines()

    def printed(self):
        return self._output.stat().st_size

    def give(self, transfers):
        self.lines_given += 1
        with suppress(BrokenPipeError):  # it has lost its database, and will be replaced
            self.process.stdin.write(json.dumps(transfers).encode() + b"\n")


class Bank:
    def __init__(self, project, database, broker_dsn, *, once=True, seed=0):
        self.project, self.database = project, database
        self.random = random.Random(seed)
        self.queues = [f"{database.url}?queue=outbox&redeliver_timeout={LEASE}", broker_dsn]
        self.staff, self.former, self.kills = [], [], Counter()
        project.env |= {"DATABASE": database.url, "OUTBOX": self.queues[0], "BROKER": broker_dsn}
        shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
        if not once:
            project.write("bank.py", project.read("bank.py").replace("ctx.once(db)", "pass"))
        self.db = database.connect(autocommit=True)
        self.db.execute(project.read("tables.sql"))

    def run(self, transfers, kills, servers):
        """Every fourth kill is of a teller. Each server is restarted twice, amid the traffic."""
        restarts = [*servers, *servers]
        due = {kills * n // (len(restarts) + 1): each for n, each in enumerate(restarts, 1)}
        step = transfers // kills
        for round in range(kills):
            self.until(lambda: self.backlog() <= 10 * step, "the backlog to shrink")
            self.strike("teller" if round % 4 == 3 else "worker", step // 2)
            if round in due:
                self.pay(step // 2)
                self.restart(due[round])
            self.pay_up_to((round + 1) * step)
        self.pay_up_to(transfers)
        self.until(self.is_empty, "empty queues")
        return self.audit()

    def audit(self):
        return Audit(*self.db.execute(AUDIT).fetchone())

    def close(self):
        self.db.close()

    def restart(self, server):
        self.db.close()
        server.kill()
        server.start()
        self.db = self.database.connect(autocommit=True)

    def tend(self):
        """What a process manager does. One that starts while a server is away exits with 1."""
        for clerk in [each for each in self.staff if each.process.poll() is not None]:
            assert clerk.process.returncode in (1, -9), self.project.read("log")[-3000:]
            self.staff.remove(clerk)
            self.former.append(clerk)
        for role in (Counter(STAFF) - Counter(each.role for each in self.staff)).elements():
            self.staff.append(Clerk(role, self.project, len(self.staff) + len(self.former)))

    def until(self, condition, what):
        """It gives up only on a bank that stands still, since a busy machine may take long."""
        deadline, rows = 0, None
        while self.tend() or not condition():
            if time.monotonic() >= deadline:
                before, rows = rows, [self.count(table) for table in ("bookings", "receipts")]
                assert rows != before, f"no {what}: {self.project.read('log')[-3000:]}"
                deadline = time.monotonic() + 3 * PATIENCE
            time.sleep(0.2)

    def all(self, role):
        return [each for each in self.staff if each.role == role]

    def count(self, table):
        return self.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    def backlog(self):
        return self.count("transfers") - self.count("receipts")

    def pay(self, count):
        """Besides these, about one line in ten has an amount that makes it roll back."""
        draw, tellers = self.random.randrange, self.all("teller")
        tellers = [each for each in tellers if each.printed()] or tellers
        while count > 0:
            line = [[draw(ACCOUNTS), draw(ACCOUNTS), draw(1, 10_000)] for _ in range(LINE)][:count]
            if draw(10):
                count -= len(line)
            else:
                line[-1][2] = 0
            self.random.choice(tellers).give(line)

    def pay_up_to(self, total):
        """What a dead teller had not committed is made up for with new transfers."""

        def answered():
            asked = [each for each in self.all("teller") if each.lines_given > 1]
            return all(len(each.lines()) == each.lines_given for each in asked)

        self.until(answered, "answer from the tellers")
        while (missing := total - self.count("transfers")) > 0:
            self.pay(missing)
            self.until(answered, "answer from the tellers")

    def strike(self, role, piece):
        """Kill one within 20 ms of a commit: before its ack, or in its next transaction."""
        deadline = time.monotonic() + 3 * PATIENCE
        while time.monotonic() < deadline:
            self.tend()
            before = {each: each.printed() for each in self.all(role)}
            if role == "teller":  # its first line is no work
                before = {each: size for each, size in before.items() if size}
            self.pay(piece)
            piece, wait_ends = LINE, time.monotonic() + LEASE
            while time.monotonic() < wait_ends:
                if busy := [each for each, size in before.items() if each.printed() > size]:
                    time.sleep(self.random.choice([0, self.random.uniform(0, 0.02)]))
                    victim = self.random.choice(busy).process
                    victim.kill()
                    victim.wait()
                    self.kills[role] += 1
                    return self.tend()
                time.sleep(0.004)
        raise AssertionError(f"no {role} works: {self.project.read('log')[-3000:]}")

    def is_empty(self):
        """A message may move between two counts, so nothing may have been booked meanwhile."""

        async def left():
            for dsn in [*self.queues, *self.queues]:
                async with open_transport(dsn, JsonSerializer()) as transport:
                    counts = await transport.statistics()
                if counts.ready or counts.delayed or counts.in_flight:
                    return True
            return False

        before = self.count("bookings")
        return not trio.run(left) and before == self.count("bookings")

    def refused(self):
        lines = (line for each in [*self.staff, *self.former] for line in each.lines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("refused"))


def bank(name, transfers, kills, once, seed):
    began = time.monotonic()
    with open_broker(name) as (new_queue, server, project), PostgresqlServer(project.folder) as db:
        run = Bank(project, db, new_queue().dsn_with_lease(LEASE), once=once, seed=seed)
        # On Kafka, each death costs the group a session timeout.
        kills = kills or (20 if name == "kafka" else 100)
        with closing(run):
            audit = run.run(transfers, kills, [db, server] if server else [db])
        print(
            f"{name}, {'with' if once else 'without'} once: {run.refused():,} rolled back, "
            f"{run.kills['worker']} workers and {run.kills['teller']} tellers killed, "
            f"{time.monotonic() - began:.0f} s\n  {audit}",
            flush=True,
        )
    return audit == Audit(audit.committed) if once else audit.applied_again > 0


if __name__ == "__main__":
    main("bank", bank, transfers=100_000, kills=0, once=1, seed=0)
