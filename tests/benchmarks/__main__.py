import argparse
import importlib
import signal
import time
from contextlib import closing

from . import publish, tables

PUBLISHED = [
    "work", "redis", "postgresql", "sqlite", "kafka", "rabbitmq", "sending", "applications",
    "latency", "idle", "growth", "local",
]  # fmt: skip
SUITES = [*PUBLISHED, "kafka_client", "long_transaction", "recycling"]


def run(comparison):
    rounds, began = 1 if comparison.once else arguments.rounds, time.monotonic()
    if not (medians := comparison.measure(rounds, arguments.only)):
        return []
    print(f"\n{comparison.title} (median of {rounds}, in {time.monotonic() - began:.0f} s)\n")
    print(tables.figures(medians), flush=True)
    if verdicts := comparison.judge(medians):
        print(tables.goals(verdicts), flush=True)
    if arguments.publish:
        publish.table(comparison, medians, rounds)
    return verdicts


parser = argparse.ArgumentParser(prog="nox -s bench --")
parser.add_argument(
    "suites", nargs="*", metavar="SUITE",
    help=f"any of {', '.join(SUITES)}; by default, those that the docs show",
)  # fmt: skip
parser.add_argument("--rounds", type=int, default=3)
either = parser.add_mutually_exclusive_group()
either.add_argument("--only", default="", metavar="REGEX", help="run the contenders that match")
either.add_argument("--publish", action="store_true", help="write the results into the docs")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the brokers are stopped too
suites, verdicts = arguments.suites or PUBLISHED, []
for suite in suites:
    with closing(importlib.import_module(f"{__package__}.{suite}").comparisons()) as comparisons:
        for comparison in comparisons:
            verdicts += run(comparison)
if arguments.publish and set(PUBLISHED) <= set(suites):
    publish.machine()
missed = [verdict for verdict in verdicts if not verdict[-1]]
print(f"{len(verdicts) - len(missed)} of {len(verdicts)} goals were reached.")
if missed and len(suites) > 1:
    print(f"\n{tables.goals(missed)}")
