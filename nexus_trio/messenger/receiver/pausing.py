"""Following what an operator has paused."""

from contextlib import suppress

import trio

from ..._util.errors import NexusError
from ..._util.logs import Logger
from ..pauses import Pauses
from .intake import Intake
from .scheduler import Scheduler

logger = Logger("nexus_trio.messenger")

LOOK_SECONDS = 1


class PauseWatch:
    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._scheduler = scheduler
        self._intake = intake
        state = intake.broker.state
        self._pauses = None if state is None else Pauses(state, intake.broker.receiver.attributes)
        self._has_looked = trio.Event()

    async def look(self) -> None:
        """The fetcher calls this before it fetches, at the start and after an outage."""
        if self._pauses is None:
            return
        paused = await self._intake.broker.read_pauses(self._pauses)
        if paused != self._intake.paused:
            logger.info("Paused on %s: %s", self._intake.path, paused)
            self._scheduler.pause(self._intake, paused)
        self._has_looked.set()

    async def run(self) -> None:
        if self._pauses is None:
            return
        await self._has_looked.wait()
        while True:
            with suppress(NexusError):  # health shows it
                await self.look()
            await self._pauses.state.wait(LOOK_SECONDS)
