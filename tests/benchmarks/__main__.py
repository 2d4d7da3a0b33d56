import argparse
import importlib

SUITES = ["sqlite", "redis", "rabbitmq", "kafka", "kafka_client", "recycling"]

parser = argparse.ArgumentParser(prog="nox -s bench --")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
for suite in arguments.suites or SUITES:
    importlib.import_module(f"{__package__}.{suite}").run(arguments.rounds)
