"""Whether a worker on PostgreSQL slows down while another transaction stays open."""

from functools import partial

import psycopg

from . import ours
from .brokers import open_brokers
from .harness import Comparison, Contender, Floor
from .postgresql import database


def beside_a_long_transaction(server, trial, keys):
    """The transaction has a snapshot and has sent a message, so no dead row can be removed."""
    with database(server) as url, psycopg.connect(url) as other:
        trial.nexus_trio("stats", ours.APP, BENCH_DSN=url)
        other.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        other.execute("SELECT nexus_send('default', 'OrderPlaced', '{}')")
        if keys:
            trial.call("ours:send_keyed", trial.count, keys, BENCH_DSN=url)
        else:
            ours.send(trial, url)
        return trial.nexus_trio(
            "consume", ours.APP, "--until-empty", BENCH_DSN=url, BENCH_HANDLER="time_tenths"
        )


def comparisons():
    names = {"1,000,000, no keys": (1_000_000, None), "400,000, 100 keys": (400_000, 100)}
    with open_brokers("PostgreSQL") as brokers:
        measure = partial(beside_a_long_transaction, brokers["PostgreSQL"].server)
        contenders = [
            Contender(name, count, partial(measure, keys=keys))
            for name, (count, keys) in names.items()
        ]
        goals = [Floor(name, "last_to_first", 0.5) for name in names]
        yield Comparison("Beside a long transaction", contenders, goals, once=True)
