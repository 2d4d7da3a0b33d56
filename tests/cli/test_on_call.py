"""The commands for being on call."""

import json
import math
import pty
import signal
import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest

from nexus_trio import Outgoing, TransportError
from nexus_trio.cli.on_call.trend import Trend
from tests.support.monitoring import Probe
from tests.support.processes import wait_until

APP = "orders:worker"


def test_a_pause_stops_a_running_worker_until_it_is_resumed(project):
    project.app()
    probe = Probe()
    project.start("consume", APP, *probe.options)
    probe.wait_for("idle")
    paused = project.run("pause", APP, "--type", "OrderPlaced").stdout
    assert (paused, probe.wait_for("paused")["reason"]) == (
        "Paused on default: OrderPlaced\n",
        "default: OrderPlaced",
    )
    project.fill(2)
    assert project.run("pause", APP).stdout == "Paused on default: everything\n"
    assert (project.handled(), probe.codes()) == ([], (200, 200))
    assert project.run("resume", APP).stdout == "Paused on default: nothing\n"
    wait_until(lambda: project.handled() == [0, 1])


@pytest.mark.parametrize(
    ("dsn", "options", "complaint"),
    [
        ("sqlite:///orders.db", ["--type", "Order"], "the types are: OrderPlaced"),
        ("kafka://127.0.0.1:1/orders?group=a", [], "keeps none"),
    ],
)
def test_a_pause_that_would_stop_nothing_is_refused(project, dsn, options, complaint):
    project.app(dsn=dsn)
    assert complaint in project.run("pause", APP, *options, code=2).stderr


@pytest.mark.parametrize(
    ("body", "options"), [("time.sleep(600)", []), ("await wait_for('go')", ["--processes", "1"])]
)
def test_running_calls_are_shown_without_their_bodies(project, body, options):
    project.app(body, before="import time")
    sent = project.run("send", APP, "OrderPlaced", '{"order_id": 987654321}')
    probe, calls = Probe(), []
    worker = project.start("consume", APP, *probe.options, *options)
    wait_until(
        lambda: (
            calls.extend(json.loads(probe.get("/running")[1] or "{}").get("running", [])) or calls
        )
    )
    [call] = calls
    assert (call["handler"], call["type"], call["attempt"]) == ("ship", "OrderPlaced", 1)
    assert 0 <= call["seconds"] < 60
    worker.send_signal(signal.SIGUSR1)
    project.wait_for("stderr", f"Running ship: OrderPlaced {call['message_id']}, attempt 1")
    assert "987654321" not in f"{call} {project.read('stderr')} {sent.stdout}"
    (project.folder / "go").touch()


SCHEDULE = """
@worker.schedule("* * * * * *", tz="Europe/Paris")
def tick(due):
    return OrderPlaced(7)
"""


def test_stats_show_the_age_the_pauses_the_types_and_the_schedules(cli, project):
    project.write("orders.py", project.read("orders.py"), SCHEDULE)
    assert "never" in cli("stats", APP).stdout
    project.run("consume", APP, "--limit", "1")
    cli("purge", APP, "--force")
    old = Outgoing(b"{}", {"type": "Old\x1b[31m"}, sent_at=time.time() - 3600)
    project.on_queue(lambda transport: transport.publish([old]))
    project.fill(2)
    cli("pause", APP, "--type", "OrderPlaced")
    found = json.loads(cli("stats", APP, "--by-type", "--format", "json").stdout)
    default, [schedule] = found["transports"]["default"], found["schedules"]
    assert (default["paused"], default["paused_types"]) == (False, ["OrderPlaced"])
    assert 3600 <= default["oldest_age"] < 3700
    types = [(each["type"], each["ready"]) for each in default["by_type"]]
    assert types == [("OrderPlaced", 2), ("Old\x1b[31m", 1)]
    assert schedule["last"] < schedule["next"]
    table = cli("stats", APP, "--by-type").stdout
    assert all(text in table for text in ("Old\\x1b[31m", "Europe/Paris", schedule["last"]))


def test_peek_shows_bodies_and_keys_as_text_and_changes_nothing(cli, project):
    assert cli("peek", APP).stdout == "No messages are queued\n"
    odd = Outgoing(b"\x1b[2J\n\xff" + b"x" * 1000, {"type": "Odd"}, b"\x1b]0;title\x07")
    project.on_queue(lambda transport: transport.publish([odd], delay=7300))
    project.fill(30)
    lines = cli("peek", APP).stdout.splitlines()
    assert (len(lines), lines[1].endswith('{"order_id": 0}')) == (21, True)
    [_, line] = cli("peek", APP, "--state", "delayed").stdout.splitlines()
    assert (line.isprintable(), "due in 2 h" in line, len(line) < 350) == (True, True, True)
    [found] = json.loads(cli("peek", APP, "--type", "Odd", "--format", "json").stdout)
    assert found.keys() >= {"message_id", "type", "state", "age", "due", "attempts", "key", "body"}
    assert (found["state"], found["key"], "body_base64" in found) == (
        "delayed",
        "\x1b]0;title\x07",
        True,
    )
    assert project.counts().ready == 30


@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, 1), (b"\n", 1, 4)])
def test_purge_asks_first(cli, project, answer, code, left):
    project.fill(3)
    project.on_queue(lambda transport: transport.publish([Outgoing(b"{}", {"type": "Other"})]))
    assert "would remove about 4 queued messages" in cli("purge", APP, code=2).stderr
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as stdin:
        terminal = project.start_on_terminal("purge", APP, "--type", "OrderPlaced", stdin=stdin)
        wait_until(lambda: "Remove about 3 queued messages for good?" in terminal.text)
        keyboard.write(answer)
        assert (terminal.wait(), project.counts().ready) == (code, left)


def test_the_watch_redraws_with_the_trend_until_ctrl_c(project):
    project.fill(100)
    # A test run that was started in the background inherits an ignored SIGINT.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    terminal = project.start_on_terminal("stats", APP, "--watch", preexec_fn=heed_ctrl_c)
    wait_until(lambda: "EMPTY IN" in terminal.text)
    project.fill(100)
    wait_until(lambda: "never" in terminal.text and "▁█" in terminal.text)
    terminal.process.send_signal(signal.SIGINT)
    assert (terminal.wait(), "Traceback" in terminal.text) == (0, False)


def test_a_trend_gives_the_rate_and_the_time_to_drain():
    trend = Trend()
    for second, ready in enumerate([0, 9000, *range(7000, 5900, -100)]):
        trend.add(second, ready)
    assert (trend.rate_in_words(), trend.time_to_drain()) == ("-100/s", "60 s")
    assert trend.sparkline()[:3] == "▁█▆"


def test_the_oldest_age_is_a_metric_that_workers_do_not_add_up(project):
    old = Outgoing(b"{}", {"type": "OrderPlaced"}, sent_at=time.time() - 3600)
    project.on_queue(lambda transport: transport.publish([old]))
    project.run("pause", APP)
    probe = Probe()
    project.start("consume", APP, *probe.options, "--processes", "2")
    wait_until(
        lambda: [w["state"] for w in probe.health().get("workers", {}).values()] == ["paused"] * 2
    )
    wait_until(lambda: probe.total("nexus_messenger_oldest_age_seconds"))
    assert 3600 <= probe.total("nexus_messenger_oldest_age_seconds") < 3700


@pytest.mark.parametrize(
    "endpoints",
    [
        "Endpoint('sqlite:///orders.db', consume=False)",
        "{'default': Endpoint('sqlite:///orders.db', forward_to='out'),"
        " 'out': Endpoint('sqlite:///out.db', consume=False)}",
    ],
    ids=["only sent to", "an outbox"],
)
def test_purge_empties_a_queue_that_no_handler_reads_only_if_it_is_named(cli, project, endpoints):
    project.write("orders.py", "from nexus_trio import *", f"worker = Worker({endpoints})")
    project.fill(3)
    assert "--endpoint" in cli("purge", APP, "--force", code=2).stderr
    assert "Removed 3" in cli("purge", APP, "--force", "--endpoint", "default").stdout


def test_peek_shows_the_body_on_a_narrow_terminal(project):
    project.fill(1)
    terminal = project.start_on_terminal("peek", APP, columns=80)
    assert (terminal.wait(), '{"order_id": 0}' in terminal.text) == (0, True)
    assert max(map(len, terminal.text.splitlines())) <= 80


@pytest.mark.parametrize("due", [1.8e12, math.inf])
def test_peek_lists_a_due_time_that_no_calendar_has(cli, project, due):
    project.on_queue(lambda transport: transport.publish([Outgoing(b"{}", {})], delay=60))
    with closing(sqlite3.connect(project.folder / "orders.db")) as db, db:
        db.execute("UPDATE nexus_delays SET due = ?", (due,))
    [found] = json.loads(cli("peek", APP, "--format", "json").stdout)
    assert found["due"] == "9999-12-31T23:59:59Z"


@pytest.mark.parametrize("command", [["peek"], ["purge", "--force"]])
def test_a_type_that_is_not_utf_8_is_refused(cli, command):
    assert "UTF-8" in cli(*command, APP, "--type", "\udcff", code=2).stderr


def test_stats_give_the_counts_when_the_oldest_message_cannot_be_read(cli, project, monkeypatch):
    async def fail(self):
        raise TransportError("a corrupt batch\x1b[2J")

    monkeypatch.setattr("nexus_trio.transports.sqlite.transport.SqliteTransport.oldest_age", fail)
    project.fill(3)
    _, counts, cause = cli("stats", APP).stdout.splitlines()
    assert counts.split() == ["default", "3", "0", "0", "0", "?", "-"]
    assert cause == "default: the oldest age is unknown: a corrupt batch\\x1b[2J"
    found = json.loads(cli("stats", APP, "--format", "json").stdout)["transports"]["default"]
    assert (found["oldest_age"], found["oldest_age_error"]) == (None, "a corrupt batch\x1b[2J")


def test_the_watch_ends_only_if_every_endpoint_refuses(project):
    project.fill(1)
    with closing(sqlite3.connect(project.folder / "orders.db")) as db, db:
        db.execute("UPDATE nexus_schema SET version = 99")
    assert "version 99" in project.run("stats", APP, "--watch", code=2).stderr
    project.app(dsn={"default": "sqlite:///orders.db", "other": "sqlite:///other.db"})
    watch = project.start("stats", APP, "--watch")
    wait_until(lambda: watch.poll() is not None or "+0.0/s" in project.read("stdout"))
    assert (watch.poll(), "version 99" in project.read("stdout")) == (None, True)
