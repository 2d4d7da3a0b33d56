"""A worker process with no parent."""

import faulthandler
import os

import trio

from ..monitoring.board import Board
from ..reports import Report
from ..settings import Settings
from .deadline import kill_if_the_gil_is_held
from .process import WorkerProcess


class _Alone:
    def __init__(self, board: Board) -> None:
        self._board = board

    def tell(self, report: Report) -> None:
        self._board.update(os.getpid(), report)
        kill_if_the_gil_is_held(report.patience)

    async def wait_for_go(self) -> None:
        await trio.lowlevel.checkpoint()


def run_alone(settings: Settings, board: Board) -> bool:
    """Returns whether it stopped on a limit."""
    try:
        return WorkerProcess(settings, _Alone(board)).run()
    finally:
        faulthandler.cancel_dump_traceback_later()
