"""The bank's sender. Each line of its input is a list of transfers, which stand or fall as one."""

import json
import sys
from uuid import uuid4

import attrs
import psycopg
from bank import DATABASE, Transfer, producer


def accept(transfers: list[Transfer], db: psycopg.Connection) -> None:
    with db.transaction():
        producer.send_many(transfers, to="outbox", key=lambda each: each.payer, connection=db)
        # If the table refuses an amount, the rollback takes the messages back too.
        rows = map(attrs.astuple, transfers)
        db.cursor().executemany("INSERT INTO transfers VALUES (%s, %s, %s, %s)", rows)


with psycopg.connect(DATABASE, autocommit=True) as db:
    for line in sys.stdin:
        transfers = [Transfer(uuid4(), *fields) for fields in json.loads(line)]
        try:
            accept(transfers, db)
        except psycopg.errors.CheckViolation:
            print("refused", len(transfers), flush=True)
        else:
            print("accepted", len(transfers), flush=True)
