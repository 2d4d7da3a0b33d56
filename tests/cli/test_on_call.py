"""Pausing workers, and seeing what they run."""

import json
import signal

import pytest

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
