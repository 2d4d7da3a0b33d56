import json
import sys

import pytest
import trio
from click.testing import CliRunner

from nexus_trio import JsonSerializer, Outgoing, open_transport
from nexus_trio.cli import main
from tests.support.processes import Project

PRELUDE = """
import contextlib, logging, os, sys, time
import attrs, trio
from nexus_trio import *

@attrs.frozen
class OrderPlaced:
    order_id: int

def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")

async def wait_for(name):
    while not os.path.exists(name):
        await trio.sleep(0.01)
"""


class Orders(Project):
    """A project whose APP is `orders:worker`."""

    def app(self, body="note(order.order_id)", *, dsn="sqlite:///orders.db", before="", args=""):
        handler = f"@worker.handler\nasync def ship(order: OrderPlaced):\n    {body}\n"
        self.write("orders.py", PRELUDE, before, f"worker = Worker({dsn!r}, {args})", handler)

    def on_queue(self, job):
        async def connected():
            dsn = f"sqlite:///{self.folder}/orders.db"
            async with open_transport(dsn, JsonSerializer()) as transport:
                return await job(transport)

        return trio.run(connected)

    def fill(self, count):
        bodies = [json.dumps({"order_id": n}).encode() for n in range(count)]
        batch = [Outgoing(body, {"type": "OrderPlaced"}) for body in bodies]
        self.on_queue(lambda transport: transport.publish(batch))

    def counts(self):
        return self.on_queue(lambda transport: transport.statistics())

    def queued(self):
        return self.on_queue(lambda transport: transport.get(100_000, 2**30))

    def handled(self):
        return [int(line) for line in self.read("notes").split() if line.isdigit()]


@pytest.fixture
def project(tmp_path):
    with Orders(tmp_path) as project:
        project.app()
        yield project


@pytest.fixture
def cli(project, monkeypatch):
    """Runs the command in this process, and checks its exit code."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def invoke(*args, input=None, code=0):
        try:
            result = CliRunner().invoke(main, args, input=input, catch_exceptions=False)
        finally:
            sys.modules.pop("orders", None)
        assert result.exit_code == code, result.output
        return result

    return invoke
