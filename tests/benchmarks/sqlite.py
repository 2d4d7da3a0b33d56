from . import ours
from .harness import Contender, Goal, compare

DSN = "sqlite:///orders.db"


def huey(trial):
    trial.call("peer_huey:fill")
    return trial.call("peer_huey:consume")


def run(rounds):
    whole = "nexus-trio, with start-up and exit"
    contenders = [
        Contender("nexus-trio", 100_000, lambda trial: ours.consume(trial, DSN)),
        Contender(whole, 100_000, lambda trial: ours.whole_command(trial, DSN)),
        Contender("huey", 10_000, huey),
    ]
    compare("SQLite", contenders, [Goal("nexus-trio", "huey", 10), Goal(whole, "huey", 10)], rounds)
