"""`failed show`, `retry` and `remove`."""

import base64
import json
import os
import pty
import sqlite3
import subprocess
from contextlib import closing

import pytest
from rich.cells import cell_len

from nexus_trio import Failure, Outgoing, TransportStatistics
from tests.support.processes import wait_until

APP = "orders:worker"
FORCE = {"remove": ["--force"]}


def park(project, bodies, text="OrderPlaced"):
    async def job(transport):
        await transport.publish([Outgoing(body, {"type": text}) for body in bodies])
        while deliveries := await transport.get(1000, 2**30):
            await transport.reject([Failure(d, f"bad {text}", f"in {text}") for d in deliveries])
        return [message.id for message in await transport.list_failed()]

    return project.on_queue(job)


def show_json(cli):
    return json.loads(cli("failed", "show", APP, "--format", "json").stdout)


def test_an_empty_store_is_said_to_be_empty(cli):
    assert cli("failed", "show", APP).stdout == "No messages are parked\n"
    assert show_json(cli) == []


def test_a_parked_message_is_shown_retried_and_handled(cli, project):
    project.app("raise UnrecoverableError('no stock')")
    project.fill(1)
    cli("consume", APP, "--until-empty")
    (shown,) = show_json(cli)
    assert (shown["type"], shown["attempts"]) == ("OrderPlaced", 1)
    assert shown["body"] == '{"order_id": 0}'
    assert "no stock" in shown["error"]
    assert "in ship" in cli("failed", "show", APP, shown["id"]).stdout

    project.app()
    assert cli("failed", "retry", APP, shown["id"]).stdout == "Requeued 1 message\n"
    cli("consume", APP, "--until-empty")
    assert project.handled() == [0]


def test_a_body_that_is_not_utf8_can_be_recovered_exactly(cli, project):
    park(project, [b"\xff\x00a", "é\\xff".encode(), None])
    binary, text, null = show_json(cli)
    assert base64.b64decode(binary["body_base64"]) == b"\xff\x00a"
    assert (text["body"], null["body"]) == ("é\\xff", None)
    assert "body_base64" not in text


@pytest.mark.parametrize("args", [[], ["1"], ["--format", "json"]])
def test_control_characters_are_escaped(cli, project, args):
    text = "x\x1b]0;title\x07\x9b\r\u202e[red]"
    park(project, [text.encode()], text)
    output = cli("failed", "show", APP, *args).stdout
    assert "title" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(("command", "ready"), [("retry", 2500), ("remove", 0)])
def test_every_page_of_a_large_store_is_reached(cli, project, command, ready):
    ids = park(project, [b"{}"] * 2500)
    assert [shown["id"] for shown in show_json(cli)] == ids
    assert len(cli("failed", "show", APP).stdout.splitlines()) == 2501
    assert "2500 messages" in cli("failed", command, APP, "--all", *FORCE.get(command, [])).stdout
    assert project.counts() == TransportStatistics(ready, 0, 0, 0)


@pytest.mark.parametrize(("command", "left"), [("show", 2), ("retry", 1), ("remove", 1)])
def test_unknown_ids_are_named_and_the_known_ones_are_served(cli, project, command, left):
    first, second = park(project, [b"{}"] * 2)
    result = cli(
        "failed", command, APP, first, "99", f"0{second}", "x", *FORCE.get(command, []), code=1
    )
    assert result.stderr == f"Error: not in the failed store: '99', '0{second}', 'x'\n"
    assert project.counts().failed == left


def test_a_closed_pipe_is_quiet(project):
    park(project, [b"{}"] * 5000)
    process = project.start("failed", "show", APP, stdout=subprocess.PIPE)
    assert process.stdout.readline().startswith(b"ID")
    process.stdout.close()
    assert process.wait(60) == 0
    assert project.read("stderr") == ""


def test_filters_choose_messages_in_place_of_all(cli, project):
    for text in ("Order", "OrderPlaced", "Refund"):
        park(project, [b"{}"] * 2, text)
    assert len(cli("failed", "show", APP, "--error", "d Order").stdout.splitlines()) == 5
    both = cli("failed", "show", APP, "--type", "Refund", "--error", "Order")
    assert both.stdout == "No parked message matches\n"
    assert cli("failed", "remove", APP, "--type=Order", "--force").stdout == "Removed 2 messages\n"
    assert cli("failed", "retry", APP, "--error", "fund").stdout == "Requeued 2 messages\n"
    assert [shown["type"] for shown in show_json(cli)] == ["OrderPlaced"] * 2


def test_remove_refuses_without_a_terminal(cli, project):
    park(project, [b"{}"] * 2)
    error = cli("failed", "remove", APP, "--all", input="y\n", code=2).stderr
    assert "2 messages" in error
    assert "--force" in error
    assert project.counts().failed == 2


@pytest.mark.parametrize(
    ("answer", "code", "left"),
    [
        (b"y\n", 0, ["New"] * 2),
        (b"\n", 1, ["Old", "New", "New"]),
        (b"\x04", 1, ["Old", "New", "New"]),
    ],
)
def test_remove_asks_and_removes_only_what_it_counted(cli, project, answer, code, left):
    _, last = park(project, [b"{}"] * 2, "Old")
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard:
        terminal = project.start_on_terminal("failed", "remove", APP, "--all", stdin=theirs)
        os.close(theirs)
        wait_until(lambda: "Remove 2 messages for good?" in terminal.text, "the question")
        project.on_queue(lambda transport: transport.remove_failed([last]))  # as another operator
        park(project, [b"{}"] * 2, "New")
        keyboard.write(answer)
        assert terminal.wait() == code
    assert [shown["type"] for shown in show_json(cli)] == left


@pytest.mark.parametrize(("columns", "lines"), [(30, 4), (80, 4), (160, 2)])
def test_the_table_fits_the_terminal(project, columns, lines):
    park(project, [b"{}"], "注文" * 100)
    terminal = project.start_on_terminal("failed", "show", APP, columns=columns)
    assert terminal.wait() == 0
    assert "bad 注文" in terminal.text
    assert len(terminal.text.splitlines()) == lines
    assert max(map(cell_len, terminal.text.splitlines())) <= columns


@pytest.mark.parametrize(("at", "year"), [(1.8e12, "9999"), (-1e18, "1970")])
def test_a_time_that_no_calendar_has_hides_no_parked_message(cli, project, at, year):
    park(project, [b"{}"])
    with closing(sqlite3.connect(project.folder / "orders.db")) as db, db:
        db.execute("UPDATE nexus_failed SET failed_at = ?", (at,))
    assert [shown["failed_at"][:4] for shown in show_json(cli)] == [year]
