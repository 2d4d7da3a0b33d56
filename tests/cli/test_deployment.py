"""The files in examples/deploy."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nexus_trio.cli.consume import consume
from nexus_trio.cli.monitoring.otel import FLUSH_SECONDS
from nexus_trio.cli.running.deadline import CLEAN_UP_SECONDS
from nexus_trio.worker.running import STOP_SECONDS
from tests.support.monitoring import program
from tests.support.processes import wait_until

DEPLOY = Path(__file__).parents[2] / "examples/deploy"
BIN = Path(sys.executable).parent


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("orders.service", "TimeoutStopSec="),
        ("supervisord.conf", "stopwaitsecs="),
        ("kubernetes.yaml", "terminationGracePeriodSeconds: "),
    ],
)
def test_the_manager_waits_longer_than_our_longest_stop(file, setting):
    text = (DEPLOY / file).read_text()
    timeout, margin = map(int, re.search(r"timeout \((\d+)\) plus (\d+)", text).groups())
    assert timeout == STOP_SECONDS
    # Once for the worker's clean-up, and once for a thread that holds up the exit.
    assert margin > 2 * CLEAN_UP_SECONDS + FLUSH_SECONDS
    assert int(re.search(rf"{setting}(\d+)", text)[1]) >= timeout + margin
    known = {name for each in consume.params for name in (*each.opts, each.envvar)}
    assert set(re.findall(r"NEXUS_TRIO_\w+|--[a-z-]+", text)) - {"--now"} <= known


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is missing")
    unit = tmp_path / "orders.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/srv/orders/.venv/bin", str(BIN)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stderr


def test_supervisord_takes_the_worker_through_a_recycle_and_a_stop(project):
    command = [program("supervisord", "supervisor"), "-c", "supervisord.conf"]
    project.app('note(order.order_id); order.order_id == 10_000 and await wait_for("go")')
    project.fill(10_001)
    shutil.copy(DEPLOY / "supervisord.conf", project.folder)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    env = {**project.env, "PATH": path, "TMPDIR": str(project.folder)}
    with subprocess.Popen(command, cwd=project.folder, env=env, stdout=subprocess.DEVNULL) as boss:
        try:
            wait_until(lambda: project.read("notes").endswith("10000\n"))
            boss.terminate()
            project.wait_for("orders.log", "Stopping: received SIGTERM")
        finally:
            project.write("go")
            boss.terminate()
    assert "reached the limit of 10" in project.read("orders.log")
    assert "stopped: orders (exit status 0)" in project.read("supervisord.log")
    assert project.handled() == list(range(10_001))
    assert project.queued() == []
