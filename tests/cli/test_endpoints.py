"""The commands on a worker with several endpoints."""

import json
import os

import pytest

from tests.cli.conftest import PRELUDE

APP = "orders:worker"
ORDER = ("OrderPlaced", '{"order_id": 1}')
TYPES = """
@attrs.frozen
class Audit:
    who: str

class Digits:
    def encode(self, message):
        return b"%d" % (100 // message.order_id), {"format": "digits"}
"""
QUEUE = "'sqlite:///orders.db'"
OTHER = "'sqlite:///other.db'"


def define(project, endpoints, body="note(order.order_id)", before=""):
    handler = f"@worker.handler\nasync def ship(order: OrderPlaced):\n    {body}\n"
    project.write("orders.py", PRELUDE, TYPES, before, f"worker = Worker({endpoints})", handler)


def stats(cli, code=0):
    return json.loads(cli("stats", APP, "--format", "json", code=code).stdout)["transports"]


def test_send_and_consume_use_the_endpoints_named(cli, project):
    define(project, f"dict(a={QUEUE}, b={OTHER})")
    assert "--to" in cli("send", APP, *ORDER, code=2).stderr
    assert "a, b" in cli("consume", APP, "c", code=2).stderr
    for name in "abb":
        cli("send", APP, *ORDER, "--to", name)
    cli("consume", APP, "b", "--until-empty")
    assert project.handled() == [1, 1]
    assert {name: counts["ready"] for name, counts in stats(cli).items()} == {"a": 1, "b": 0}


@pytest.mark.parametrize("option", ["default=Audit", "serializer=JsonSerializer(Audit)"])
def test_a_type_that_only_the_endpoint_knows_is_sent(cli, project, option):
    define(project, f"Endpoint({QUEUE}, {option})")
    cli("send", APP, "Audit", '{"who": 1}', code=2)
    cli("send", APP, "Audit", '{"who": "me", "more": 1}')
    assert [message.body for message in project.queued()] == [b'{"who": "me", "more": 1}']


def test_a_pydantic_model_is_checked_and_sent(cli, project):
    model = "import pydantic\nclass OrderPlaced(pydantic.BaseModel):\n    order_id: int"
    define(project, QUEUE, before=model)
    assert "order_id" in cli("send", APP, "OrderPlaced", "{}", code=2).stderr
    cli("send", APP, *ORDER)
    cli("consume", APP, "--until-empty")
    assert project.handled() == [1]


def test_an_endpoints_own_serializer_encodes_the_message(cli, project):
    define(project, f"Endpoint({QUEUE}, serializer=Digits())")
    lines = '{"order_id": 2}\n{"order_id": 0}'
    assert "line 2" in cli("send", APP, "OrderPlaced", "--file=-", input=lines, code=2).stderr
    cli("send", APP, *ORDER)
    assert [(m.body, m.headers) for m in project.queued()] == [(b"100", {"format": "digits"})]


def test_a_broken_endpoint_does_not_hide_the_others(cli, project):
    define(project, f"dict(broken='sqlite:///no/such.db', a={QUEUE})")
    project.fill(2)
    found = stats(cli, code=2)
    assert found["a"]["ready"] == 2
    assert "folder does not exist" in found["broken"]["error"]
    table = cli("stats", APP, code=2)
    rows = [line.split()[:5] for line in table.stdout.splitlines()[1:]]
    assert rows == [["broken", *"????"], ["a", *"2000"]]
    assert "'broken'" in table.stderr


def test_parked_messages_name_their_endpoint_and_an_id_is_never_guessed(cli, project):
    define(project, f"dict(default={QUEUE}, b={OTHER})", "raise UnrecoverableError('no')")
    cli("send", APP, *ORDER)
    cli("send", APP, *ORDER, "--to", "b")
    cli("consume", APP, "--until-empty")
    shown = json.loads(cli("failed", "show", APP, "--format", "json").stdout)
    assert [(each["transport"], each["id"]) for each in shown] == [("default", "1"), ("b", "1")]
    table = cli("failed", "show", APP).stdout.splitlines()
    assert [line.split()[0] for line in table] == ["ENDPOINT", "default", "b"]
    for command in (["show"], ["retry"], ["remove", "--force"]):
        assert "--endpoint" in cli("failed", *command, APP, "1", code=2).stderr
    cli("failed", "remove", APP, "1", "--transport", "b", "--force")
    assert cli("failed", "retry", APP, "--all").stdout == "Requeued 1 message (default: 1)\n"


def test_a_closed_output_leaves_no_endpoint_unpaused(cli, project):
    define(project, f"dict(a={QUEUE}, b={OTHER})")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert project.start("pause", APP, stdout=closed).wait(60) == 0
    assert [each["paused"] for each in stats(cli).values()] == [True, True]
