"""`send` and `stats`."""

import json
import signal
import subprocess

import pytest

from nexus_trio import Transport, TransportError
from nexus_trio.cli.sending import jsonlines

SEND = ("send", "orders:worker", "OrderPlaced")
GOOD = b'{"order_id": 1}'


def test_the_bytes_type_and_key_arrive_as_given(cli, project):
    body = '{ "order_id": 1,\n "note": "é" }'
    assert cli(*SEND, body, "--key", "c7").stdout == "Sent 1 OrderPlaced message\n"
    (message,) = project.queued()
    assert (message.body, message.key) == (body.encode(), b"c7")
    assert message.headers == {"type": "OrderPlaced"}


def test_stats_count_ready_and_delayed_messages_whatever_the_module_prints(cli, project):
    project.app(before="print('hello')")
    cli(*SEND, GOOD.decode())
    cli(*SEND, "--file", "-", "--delay", "3600", input=GOOD + b"\n" + GOOD)
    counts = {"ready": 1, "delayed": 2, "in_flight": 0, "failed": 0}
    as_json = cli("stats", "orders:worker", "--format", "json").stdout
    assert json.loads(as_json)["transports"]["default"].items() >= counts.items()
    assert cli("stats", "orders:worker").stdout.splitlines()[1].split()[:5] == [
        "default",
        "1",
        "2",
        "0",
        "0",
    ]


def test_a_bom_crlf_and_blank_lines_are_dropped_and_unknown_fields_are_kept(cli, project):
    second = '{"order_id": 2, "extra": "a\u2028b", "price": 1.10}'.encode()
    data = b"\xef\xbb\xbf" + GOOD + b"\r\n\r\n  \r\n" + second
    (project.folder / "in.jsonl").write_bytes(data)
    cli(*SEND, "--file", "in.jsonl")
    assert [message.body for message in project.queued()] == [GOOD, second]


def test_an_empty_file_sends_nothing(cli):
    assert cli(*SEND, "--file", "-", input=b"").stdout == "Sent 0 OrderPlaced messages\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"order_id": ', "truncated"),
        (b'{"order_id": "1"}', "order_id"),
        (b"{}", "order_id"),
        (GOOD + GOOD, "trailing"),
        (b'{"order_id": 1, "note": "\xe9"}', "not UTF-8"),
        (b'{"order_id": 1, "x": ' + b"[" * 200_000, "too deeply"),
        (b" " * 2**19 + GOOD, "max_message_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "line",
)
def test_a_bad_line_is_named_and_nothing_is_sent(cli, project, monkeypatch, line, cause):
    monkeypatch.setattr(jsonlines, "CHUNK_MESSAGES", 1)
    project.app(dsn="sqlite:///orders.db?max_message_size=256K")
    result = cli(*SEND, "--file", "-", input=b"\n".join([GOOD, b"", line, GOOD]), code=2)
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: line 3: ")
    assert cause in message
    assert project.queued() == []


def test_the_size_limit_counts_neither_the_bom_nor_the_line_ending(cli, project):
    project.app(dsn=f"sqlite:///orders.db?max_message_size={len(GOOD)}")
    cli(*SEND, "--file", "-", input=b"\xef\xbb\xbf" + GOOD + b"\r\n")
    assert "max_message_size" in cli(*SEND, "--file", "-", input=GOOD + b" \n", code=2).stderr
    assert "max_message_size" in cli(*SEND, GOOD.decode() + " ", code=2).stderr
    assert [message.body for message in project.queued()] == [GOOD]


def test_a_send_that_is_cut_short_says_where_to_go_on(cli, project, monkeypatch):
    publish = Transport.publish

    async def fail_after_four(self, batch, **options):
        if (await self.statistics()).ready == 4:
            raise TransportError("the disk is full")
        await publish(self, batch, **options)

    monkeypatch.setattr(Transport, "publish", fail_after_four)
    monkeypatch.setattr(jsonlines, "CHUNK_MESSAGES", 2)
    result = cli(*SEND, "--file", "-", input=b"\n" + (GOOD + b"\n") * 7, code=1)
    assert "4 of 7 messages were sent; to send the rest, start at line 6" in result.stderr
    assert project.counts().ready == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_send_gives_the_exact_count(project, number):
    signalling = f"""
    publish = Transport.publish
    async def signal_first(*args, **kwargs):
        os.kill(os.getpid(), {int(number)})
        await publish(*args, **kwargs)
    Transport.publish = signal_first
    """
    project.app(before=signalling)
    result = project.run(*SEND, "--file", "-", input='{"order_id": 1}\n' * 6000, code=1)
    assert "5000 of 6000 messages were sent; to send the rest, start at line 5001" in result.stderr
    assert project.counts().ready == 5000


def test_sigterm_while_the_input_is_read_sends_nothing(project):
    process = project.start(*SEND, "--file", "-", stdin=subprocess.PIPE)
    process.stdin.write((GOOD + b"\n") * 20_000)  # more than a pipe holds, so reading has begun
    process.stdin.flush()
    process.terminate()
    assert process.wait(60) == 1
    assert project.read("stderr") == "Error: interrupted. Nothing was sent\n"
    assert project.queued() == []
