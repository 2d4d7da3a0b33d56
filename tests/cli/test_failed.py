"""`failed show`, `retry` and `remove`."""

import base64
import json
import subprocess

import pytest

from nexus_trio import Failure, Outgoing, TransportStatistics

APP = "orders:worker"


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
    assert "2500 messages" in cli("failed", command, APP, "--all").stdout
    assert project.counts() == TransportStatistics(ready, 0, 0, 0)


@pytest.mark.parametrize(("command", "left"), [("show", 2), ("retry", 1), ("remove", 1)])
def test_unknown_ids_are_named_and_the_known_ones_are_served(cli, project, command, left):
    first, second = park(project, [b"{}"] * 2)
    result = cli("failed", command, APP, first, "99", f"0{second}", "x", code=1)
    assert result.stderr == f"Error: not in the failed store: '99', '0{second}', 'x'\n"
    assert project.counts().failed == left


def test_a_closed_pipe_is_quiet(project):
    park(project, [b"{}"] * 5000)
    process = project.start("failed", "show", APP, stdout=subprocess.PIPE)
    assert process.stdout.readline().startswith(b"ID")
    process.stdout.close()
    assert process.wait(60) == 0
    assert project.read("stderr") == ""
