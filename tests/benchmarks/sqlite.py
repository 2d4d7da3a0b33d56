from . import ours
from .harness import Contender, Goal, compare

DSN = "sqlite:///orders.db"


def huey(trial, fsync):
    trial.call("peer_huey:fill", BENCH_FSYNC=False)
    return trial.call("peer_huey:consume", BENCH_FSYNC=fsync)


def run(rounds):
    whole = "nexus-trio, with start-up and exit"
    contenders = [
        Contender("nexus-trio", 100_000, lambda trial: ours.consume(trial, DSN)),
        Contender(whole, 100_000, lambda trial: ours.whole_command(trial, DSN)),
        ours.keyed_contender(lambda: DSN),
        Contender("huey", 10_000, lambda trial: huey(trial, fsync=True)),
        # Not its default, and a power cut can then corrupt the file.
        Contender("huey, fsync off", 10_000, lambda trial: huey(trial, fsync=False)),
    ]
    goals = [
        Goal("nexus-trio", "huey", 10),
        Goal(whole, "huey", 10),
        Goal(ours.KEYED, "nexus-trio", 0.5),
    ]
    compare("SQLite", contenders, goals, rounds)
