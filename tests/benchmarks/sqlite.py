from . import ours
from .brokers import open_brokers
from .harness import Comparison, Contender, Goal

WHOLE = "nexus-trio, with start-up and exit"


def huey(trial, fsync):
    trial.call("peer_huey:fill", BENCH_FSYNC=False)
    return trial.call("peer_huey:consume", BENCH_FSYNC=fsync)


def comparisons():
    with open_brokers("SQLite") as brokers:
        broker = brokers["SQLite"]
        contenders = [
            ours.plain(broker),
            Contender(WHOLE, ours.COUNT, lambda trial: ours.whole_command(trial, broker())),
            ours.keyed(broker),
            ours.observed(broker),
            Contender("huey", 5000, lambda trial: huey(trial, fsync=True)),
            # Not its default, and a power cut can then corrupt the file.
            Contender("huey, fsync off", 5000, lambda trial: huey(trial, fsync=False)),
        ]
        goals = [
            Goal(ours.PLAIN, "huey", 15),
            Goal(WHOLE, "huey", 10),
            Goal(ours.KEYED, ours.PLAIN, 0.5),
            Goal(ours.OBSERVED, ours.PLAIN, 0.7),
        ]
        yield Comparison("SQLite", contenders, goals)
