"""systemd's readiness and watchdog notices, when it asks for them (see sd_notify(3))."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..._util.errors import printable
from ...worker.health import HealthState
from .status import ServiceStatus

#: They are meant for the main process alone.
VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


@contextmanager
def notify_systemd(service: ServiceStatus) -> Iterator[None]:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        yield
        return
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    watched = ours and "WATCHDOG_USEC" in os.environ
    ended = threading.Event()

    def send(*lines: str) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            target = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, target)

    def keep_telling() -> None:
        told = None
        while not ended.wait(0.2):
            health = service.health()
            if watched and health.live:
                send("WATCHDOG=1")
            if health != told:
                status = printable(f"STATUS={health.state}: {health.reason}".removesuffix(": "))
                stopping = health.state is HealthState.STOPPING and service.is_ending
                send(status, *["READY=1"] * health.ready, *["STOPPING=1"] * stopping)
                told = health

    thread = threading.Thread(target=keep_telling, name="systemd", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if service.has_consumed:  # even if it was all over before the first notice
            send("READY=1")
        send("STOPPING=1")
