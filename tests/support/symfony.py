"""Real Symfony Messenger, through the program in symfony.php."""

import json
import shutil
import subprocess
from pathlib import Path

import msgspec

from nexus_trio import message_type
from tests.benchmarks.harness import Contender
from tests.benchmarks.meter import NOTE

from .processes import PATIENCE
from .servers import Unavailable

PROGRAM = ("php", str(Path(__file__).with_suffix(".php")))


@message_type("App\\Message\\OrderPlaced")
class OrderPlaced(msgspec.Struct, rename="camel", frozen=True):
    order_id: int
    note: str = ""


class Symfony:
    def __init__(self):
        hint = ".ci/run lists the packages to install"
        if not shutil.which("php"):
            raise Unavailable(f"PHP is missing: {hint}")
        done = subprocess.run([*PROGRAM, "check"], capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{done.stderr.strip()}: {hint}")

    def produce(self, dsn, orders, *, delay=0, format="json"):
        lines = (
            json.dumps({"id": order.order_id, "note": order.note, "delay": round(delay * 1000)})
            for order in orders
        )
        self._run("produce", dsn, format, input="\n".join(lines))

    def consume(self, dsn, count, timeout=PATIENCE):
        """Run a worker until it has handled `count`. Each has `id`, `note`, `bus` and `at`."""
        output = self._run("consume", dsn, str(count), timeout=timeout)
        return [json.loads(line) for line in output.splitlines()]

    def _run(self, *arguments, input="", timeout=PATIENCE):
        done = subprocess.run(
            [*PROGRAM, *arguments], input=input, capture_output=True, text=True, timeout=timeout
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout


def contender(dsn_factory, count=10_000):
    """`dsn_factory()` gives a fresh queue. Raises `Unavailable` if Symfony is missing."""
    symfony = Symfony()

    def measure(trial):
        dsn = dsn_factory()
        symfony.produce(dsn, (OrderPlaced(number, NOTE) for number in range(trial.count)))
        return trial.run(*PROGRAM, "bench", dsn, trial.count)

    return Contender("Symfony", count, measure)
