import json
import re
import subprocess
from contextlib import contextmanager
from functools import partial

import psycopg

from tests.support.postgresql_server import PgBouncer, program

from . import latency, ours
from .brokers import fresh, open_brokers
from .harness import Ceiling, Comparison, Contender, Goal
from .meter import order

BARE = "bare asyncpg, batches of 500"


@contextmanager
def database(server):
    """It is dropped, so that vacuuming one contender's tables does not slow the next."""
    server.sql(f"CREATE DATABASE {(name := f'd{fresh()}')}")
    yield f"{server.url.rpartition('/')[0]}/{name}"
    server.sql(f"DROP DATABASE {name} WITH (FORCE)")


def throughput(server):
    def contender(name, count, measure):
        def in_database(trial):
            with database(server) as url:
                return measure(trial, url)

        return Contender(name, count, in_database)

    def peer(name, module, count):
        return contender(name, count, lambda trial, url: trial.call(f"{module}:consume", url))

    contenders = [
        contender(ours.PLAIN, ours.COUNT, ours.consume),
        contender(
            ours.KEYED, ours.COUNT, lambda trial, url: ours.keyed(lambda: url).measure(trial)
        ),
        peer(BARE, "postgresql_bare", ours.COUNT),
        peer("PgQueuer", "peer_pgqueuer", 20_000),
        peer("procrastinate", "peer_procrastinate", 1000),
    ]
    goals = [
        Goal(ours.PLAIN, "PgQueuer", 4),
        Goal(ours.PLAIN, "procrastinate", 100),
        Goal(ours.PLAIN, BARE, 0.5),
    ]
    return Comparison("PostgreSQL", contenders, goals)


def arrival(server, trial):
    dsn = f"{server.url}?queue={(queue := fresh())}"
    trial.nexus_trio("stats", ours.APP, BENCH_DSN=dsn)
    with server.connect(autocommit=True) as db:

        def send(order):
            db.execute("SELECT nexus_send(%s, 'OrderPlaced', %s)", (queue, json.dumps(order)))

        with latency.trickling(trial, send, every=0.15):
            return latency.nexus_trio(trial, dsn)


def waking(server, bouncer):
    contenders = [
        Contender(name, 100, partial(arrival, each))
        for name, each in (("Direct", server), ("Through PgBouncer", bouncer))
    ]
    return Comparison(
        "Waking on PostgreSQL", contenders, [Ceiling("Direct", "median_ms", 5)], once=True
    )


def commits(server, last_statement, trial):
    """Eight clients of pgbench each save an order, and then run `last_statement`."""
    body = json.dumps(order(1))
    with database(server) as url, psycopg.connect(url, autocommit=True) as db:
        trial.nexus_trio("stats", ours.APP, BENCH_DSN=url)
        for table in ("orders", "outbox"):
            db.execute(f"CREATE TABLE {table} (id bigserial PRIMARY KEY, body text)")
        script = f"BEGIN;\nINSERT INTO orders (body) VALUES ('{body}');\n{last_statement}\nCOMMIT;"
        command = [program("pgbench"), "-n", "-c8", "-T3", "-f-", url]
        output = subprocess.check_output(command, input=script.replace("BODY", body), text=True)
    return {"commits": float(re.search(r"tps = ([\d.]+)", output)[1])}


def senders_transactions(server):
    insert = "INSERT INTO outbox (body) VALUES ('BODY');"
    statements = {
        "nexus_send, all on one key": "SELECT nexus_send('default', 'OrderPlaced', 'BODY', 'k');",
        "A plain INSERT": insert,
        "A plain INSERT and NOTIFY": f"{insert.removesuffix(';')} RETURNING pg_notify('c', '');",
    }
    contenders = [
        Contender(name, 0, partial(commits, server, each)) for name, each in statements.items()
    ]
    return Comparison("The sender's transactions", contenders)


def comparisons():
    with open_brokers("PostgreSQL") as brokers:
        server = (broker := brokers["PostgreSQL"]).server
        yield throughput(server)
        yield senders_transactions(server)
        (folder := broker.folder / "pgbouncer").mkdir()
        with PgBouncer(folder, server) as bouncer:
            yield waking(server, bouncer)
