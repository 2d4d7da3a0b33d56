"""`stats --watch`. On a terminal it redraws, and elsewhere it prints each count in turn."""

import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

import trio
from rich.live import Live
from rich.text import Text

from ..._util.errors import ConfigurationError, NexusError, bare, printable
from ..._util.nurseries import open_plain_nursery
from ...messenger.errors import TransportError
from ...messenger.transport import Transport
from ...worker.worker import Worker
from ..terminal.logs import default_logging
from ..terminal.output import columns, emit
from .survey import Survey, as_json, as_table
from .trend import Trend

REDRAW_SECONDS = 1
_PATIENCE_SECONDS = 30

_Surveying = Callable[[str, Transport], Awaitable[Survey]]


def keep_watching(worker: Worker, survey: _Surveying, *, in_json: bool) -> None:
    """Until Ctrl-C."""
    watch = _Watch(worker, survey)
    with ExitStack() as stack, suppress(KeyboardInterrupt), default_logging():
        if in_json:
            trio.run(watch.run, lambda: emit(json.dumps(as_json(watch.surveys))))
        elif sys.stdout.isatty():
            live = stack.enter_context(Live(auto_refresh=False))
            cropped = partial(Text, no_wrap=True, overflow="ellipsis")
            trio.run(watch.run, lambda: live.update(cropped(watch.text()), refresh=True))
        else:
            trio.run(watch.run, lambda: emit(watch.text(), end="\n\n"))


class _Watch:
    """Each endpoint is counted by a task of its own, so a silent one does not hide the others."""

    def __init__(self, worker: Worker, survey: _Surveying) -> None:
        self._worker = worker
        self._survey = survey
        waiting = NexusError("no answer yet")
        self.surveys: dict[str, Survey | NexusError] = dict.fromkeys(worker.endpoints, waiting)
        self._trends = {name: Trend() for name in worker.endpoints}
        self._answered = trio.Event()

    async def run(self, show: Callable[[], None]) -> None:
        async with open_plain_nursery() as nursery:
            for name in self.surveys:
                nursery.start_soon(self._follow, name)
            with trio.move_on_after(REDRAW_SECONDS):
                await self._answered.wait()
            while True:
                show()
                await trio.sleep(REDRAW_SECONDS)

    def text(self) -> str:
        trends = [
            (name, each.rate_in_words(), each.time_to_drain(), each.sparkline())
            for name, each in self._trends.items()
        ]
        # A table of its own, since one with all the columns would not fit 80 of a terminal's.
        table = columns([("ENDPOINT", "CHANGE", "EMPTY IN", "TREND"), *trends])
        errors = [f"{name}: {e}" for name, e in self.surveys.items() if isinstance(e, NexusError)]
        return "\n".join([*table, "", *as_table(self.surveys), *map(printable, errors)])

    async def _follow(self, name: str) -> None:
        while True:
            try:
                await self._count_again_and_again(name)
            except Exception as raised:
                error = bare(raised)
                if not isinstance(error, NexusError):
                    raise
                self.surveys[name], self._trends[name] = error, Trend()
                if all(isinstance(each, ConfigurationError) for each in self.surveys.values()):
                    raise
                if isinstance(error, ConfigurationError):
                    return  # it would refuse again
            await trio.sleep(REDRAW_SECONDS)

    async def _count_again_and_again(self, name: str) -> None:
        async with self._worker.connect(name) as transport:
            while True:
                began = trio.current_time()
                with trio.move_on_after(_PATIENCE_SECONDS) as patience:
                    found = await self._survey(name, transport)
                if patience.cancelled_caught:
                    raise TransportError(f"no answer for {_PATIENCE_SECONDS} s")
                self.surveys[name] = found
                self._trends[name].add(began, found.counts.ready)
                self._answered.set()
                # A broker that is slow to count is left in peace for most of the time.
                await trio.sleep_until(
                    began + max(REDRAW_SECONDS, 4 * (trio.current_time() - began))
                )
