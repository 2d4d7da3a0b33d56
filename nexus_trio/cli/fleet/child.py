"""The program of a worker that has a parent. Its argument is its end of their socket."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

import trio

from ..._util.errors import ConfigurationError, bare
from ..exits import ExitCode, report_error
from ..monitoring.reports import Phase, Report
from ..running.deadline import guard_exit
from ..running.process import WorkerProcess
from ..running.signals import STOP_SIGNALS
from .orders import Go, Order, Recycle, Start, from_line, line_of

_PR_SET_PDEATHSIG = 1


class _Link:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._orders = (from_line(line, Order) for line in self._socket.makefile("rb"))
        self._go: tuple[trio.lowlevel.TrioToken, trio.Event] | None = None

    def read_start(self) -> Start:
        start = next(self._orders, None)
        if not isinstance(start, Start):
            os._exit(ExitCode.FATAL)
        return start

    def follow_orders(self, process: WorkerProcess) -> None:
        with suppress(OSError, trio.RunFinishedError):
            for order in self._orders:
                if isinstance(order, Go) and self._go is not None:
                    self._go[0].run_sync_soon(self._go[1].set)
                elif isinstance(order, Recycle):
                    process.recycle(order.reason)
        os._exit(ExitCode.FORCED)  # the parent is gone

    def tell(self, report: Report) -> None:
        if report.phase is Phase.READY and self._go is None:
            self._go = (trio.lowlevel.current_trio_token(), trio.Event())
        with suppress(OSError):
            self._socket.sendall(line_of(report))

    async def wait_for_go(self) -> None:
        assert self._go is not None
        await self._go[1].wait()


def _die_with(parent: int) -> None:
    """Linux can kill even a process that holds the GIL. Elsewhere, `follow_orders` exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(ExitCode.FORCED)


def main() -> int:
    link = _Link(int(sys.argv[1]))
    start = link.read_start()
    _die_with(start.parent)
    faulthandler.register(signal.SIGUSR2)  # the parent asks for the stacks before it kills
    process = WorkerProcess(start.settings, link)
    threading.Thread(target=link.follow_orders, args=(process,), name="orders", daemon=True).start()
    try:
        process.run()
    except Exception as error:
        if isinstance(cause := bare(error), ConfigurationError):
            link.tell(Report(usage_error=str(cause)))
            return ExitCode.USAGE
        return report_error(bare(error), as_json=start.settings.log_format == "json")
    finally:
        for number in STOP_SIGNALS:  # too late: let its exit hooks run
            signal.signal(number, signal.SIG_IGN)
        guard_exit(start.settings.logging)
    return ExitCode.OK
