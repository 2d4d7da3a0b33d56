import argparse
import importlib
import signal

from .publish import publish

SUITES = [
    "local", "sqlite", "postgresql", "redis", "kafka", "rabbitmq", "kafka_client", "sending",
    "latency", "growth", "recycling", "applications",
]  # fmt: skip

parser = argparse.ArgumentParser(prog="nox -s bench --")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--publish", action="store_true", help="write the results into the docs")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the brokers are stopped too
for suite in arguments.suites or SUITES:
    importlib.import_module(f"{__package__}.{suite}").run(arguments.rounds)
if arguments.publish:
    publish()
