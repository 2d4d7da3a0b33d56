"""A worker process with no parent."""

import faulthandler
import os

import trio

from ..monitoring.reports import Report
from ..monitoring.status import ServiceStatus
from .deadline import kill_if_the_gil_is_held
from .process import WorkerProcess
from .settings import Settings


class _Alone:
    def __init__(self, service: ServiceStatus) -> None:
        self._service = service

    def tell(self, report: Report) -> None:
        self._service.update(os.getpid(), report)
        kill_if_the_gil_is_held(report.max_silence)

    async def wait_for_go(self) -> None:
        await trio.lowlevel.checkpoint()


def run_alone(settings: Settings, service: ServiceStatus) -> bool:
    """Returns whether it stopped on a limit."""
    try:
        return WorkerProcess(settings, _Alone(service)).run()
    finally:
        faulthandler.cancel_dump_traceback_later()
