"""A bank that applies each transfer exactly once. It needs `pip install psycopg-pool`.

From this folder, with DATABASE set to a PostgreSQL URL, and BROKER to any DSN:

psql "$DATABASE" -f tables.sql
python teller.py < payments.jsonl
nexus-trio consume bank:worker --until-empty
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

import attrs
from psycopg_pool import ConnectionPool

from nexus_trio import Endpoint, HandlerContext, RetryPolicy, Worker

DATABASE = os.environ.get("DATABASE", "postgresql://postgres:postgres@localhost:5432/postgres")
BROKER = os.environ.get("BROKER", "sqlite:///broker.db")
OUTBOX = os.environ.get("OUTBOX", f"{DATABASE}?queue=outbox")


@attrs.frozen
class Transfer:
    id: UUID
    payer: int
    payee: int
    cents: int


@attrs.frozen
class Receipt:
    transfer: UUID


@contextmanager
def open_pool() -> Iterator[ConnectionPool]:
    with ConnectionPool(DATABASE, min_size=2, check=ConnectionPool.check_connection) as pool:
        yield pool


worker = Worker(
    {"default": BROKER, "outbox": Endpoint(OUTBOX, forward_to="default")},
    lifespan=open_pool,
    retry=RetryPolicy(max_retries=20),  # enough to outlast a restart of the database
)
producer = worker.producer()


@worker.handler(batch_size=250, batch_wait=0.05)
def book(transfers: list[Transfer], ctx: HandlerContext[ConnectionPool]) -> None:
    changes = Counter[int]()
    for transfer in transfers:
        changes[transfer.payer] -= transfer.cents
        changes[transfer.payee] += transfer.cents

    with ctx.state.connection() as db:  # commits, or rolls back on an error
        ctx.once(db)
        db.execute("INSERT INTO bookings SELECT unnest(%s)", [[each.id for each in transfers]])
        # In the order of the accounts, so that two workers cannot deadlock.
        db.execute(
            """INSERT INTO accounts SELECT * FROM unnest(%s::int[], %s::bigint[]) ORDER BY 1
            ON CONFLICT (id) DO UPDATE SET balance = accounts.balance + excluded.balance""",
            [list(changes), list(changes.values())],
        )
        producer.send_many([Receipt(each.id) for each in transfers], to="outbox", connection=db)
    print("booked", len(transfers), flush=True)


@worker.handler(batch_size=250, batch_wait=0.05)
def file(receipts: list[Receipt], ctx: HandlerContext[ConnectionPool]) -> None:
    with ctx.state.connection() as db:
        ctx.once(db)
        db.execute("INSERT INTO receipts SELECT unnest(%s)", [[each.transfer for each in receipts]])
    print("filed", len(receipts), flush=True)
