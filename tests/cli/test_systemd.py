"""The notices that systemd asks for, on a socket that stands in for its own."""

import socket
import uuid

import pytest

from tests.support.stuck import LIMITS_WAIT_FOR_A_CALL


class Manager:
    def __init__(self, channel):
        self._channel = channel
        self.heard = []

    def wait_for(self, start):
        while True:
            lines = self._channel.recv(4096).decode().split("\n")
            self.heard += lines
            if any(line.startswith(start) for line in lines):
                return


@pytest.fixture
def systemd(project, request, monkeypatch):
    monkeypatch.chdir(project.folder)  # a socket's whole path may be too long
    name = f"@{uuid.uuid4()}" if getattr(request, "param", None) == "abstract" else "notify"
    project.env |= {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "30000000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(name.replace("@", "\0"))
        channel.settimeout(60)
        yield Manager(channel)


@pytest.mark.parametrize(
    ("systemd", "mode"), [("path", ()), ("abstract", ("--processes", "1"))], indirect=["systemd"]
)
def test_it_is_ready_only_once_it_consumes_and_says_when_it_stops(project, systemd, mode):
    project.app(before='while not os.path.exists("go"): time.sleep(0.01)')
    process = project.start("consume", "orders:worker", *mode)
    systemd.wait_for("STATUS=starting")
    assert "READY=1" not in systemd.heard
    project.write("go")
    systemd.wait_for("READY=1")
    systemd.wait_for("WATCHDOG=1")
    process.terminate()
    systemd.wait_for("STOPPING=1")
    assert process.wait(60) == 0


def test_the_watchdog_is_not_fed_while_the_loop_is_blocked(project, systemd):
    sooner = "import nexus_trio.cli.running.reporter as r; r.STALLED_SECONDS = 1"
    project.app("time.sleep(60)", before=sooner)
    project.fill(1)
    project.start("consume", "orders:worker")
    systemd.wait_for("STATUS=stalled")
    systemd.heard.clear()
    systemd.wait_for("STATUS=stalled")
    assert "WATCHDOG=1" not in systemd.heard


def test_a_recycle_that_waits_for_a_handler_does_not_start_the_stop_timeout(project, systemd):
    project.app('note("began"); await wait_for("go")', before=LIMITS_WAIT_FOR_A_CALL)
    project.fill(1)
    project.start("consume", "orders:worker", "--time-limit", "1")
    systemd.wait_for("STATUS=stopping")
    systemd.wait_for("WATCHDOG=1")
    assert "STOPPING=1" not in systemd.heard
