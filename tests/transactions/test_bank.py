"""examples/bank: as its docstring runs it, and in a short form of `nox -s bank`."""

import subprocess
import sys
import uuid
from contextlib import closing

import pytest

from tests.bank import Audit, Bank
from tests.support.brokers import Sqlite
from tests.support.postgresql_server import PostgresqlServer
from tests.support.processes import PATIENCE, Project


@pytest.fixture
def bank(tmp_path, postgresql):  # the fixture skips if PostgreSQL is not installed
    broker = Sqlite(tmp_path).dsn_with_lease(1)
    with (
        PostgresqlServer(tmp_path) as database,
        Project(tmp_path) as project,
        closing(Bank(project, database, broker)) as bank,
    ):
        yield bank


def test_the_sample_payments_are_booked_and_the_audit_finds_each_fault(bank):
    with open(bank.project.folder / "payments.jsonl") as lines:
        teller = bank.project.spawn(
            [sys.executable, "teller.py"], stdin=lines, stdout=subprocess.PIPE
        )
    assert teller.communicate(timeout=PATIENCE)[0] == b"accepted 2\nrefused 2\naccepted 1\n"
    bank.project.run("consume", "bank:worker", "--until-empty")
    balances = bank.db.execute("SELECT * FROM accounts ORDER BY id").fetchall()
    assert (balances, bank.audit()) == ([(1, -700), (2, 500), (3, 200)], Audit(3))

    ids = dict(bank.db.execute("SELECT cents, id FROM transfers").fetchall())
    stray = uuid.uuid4()
    for table in "bookings", "receipts":
        bank.db.execute(f"DELETE FROM {table} WHERE transfer = %s", [ids[50]])
        bank.db.execute(f"INSERT INTO {table} VALUES (%s), (%s)", [ids[250], stray])
    bank.db.execute("UPDATE accounts SET balance = 0 WHERE id = 2")
    assert bank.audit() == Audit(3, 1, 1, 1, 1, 1, 1)


def test_each_transfer_is_applied_once_although_processes_are_killed(bank):
    audit = bank.run(transfers=800, kills=4, servers=[])
    assert (audit, audit.committed >= 800) == (Audit(audit.committed), True)
    assert (bank.kills, bank.refused() > 0) == ({"worker": 3, "teller": 1}, True)
