"""Finding the message that kills the process, among all that a dead worker held.

Each suspect has the worker to itself, and its attempt is counted in the broker before it begins,
since afterwards there may be no process to count it.
"""

from __future__ import annotations

import itertools
import logging
from typing import TYPE_CHECKING

from ..._util.throttle import ThrottledLog
from ..failed import Failure
from .held import OFFERED, RUNNING, SETTLING, Held
from .outbox import Outbox

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

# A fast worker dies holding thousands. Once so many have passed, they are counted in blocks.
_SINGLY = 100
_LARGEST_BLOCK = 100


class Trials:
    def __init__(self, dispatcher: Dispatcher, log: ThrottledLog) -> None:
        self._dispatcher = dispatcher
        self._group = dispatcher.group
        self._passed = 0
        self.outbox = Outbox("count an attempt", self._record, log)
        self.accusations = Outbox("count an attempt", self._record_accusations, log)

    def begin(self, held: Held) -> None:
        attempts = held.delivery.attempts
        if held.charged:
            held.outlet.push(held)
        elif self._has_attempts_left(held, attempts) or not attempts:
            self.outbox.put((held, True))
        else:
            self._convict(held)

    def passed(self, held: Held) -> None:
        """It was handled. If the next crash could cost it its last attempt, wait for the ack."""
        self._passed += 1
        if self._group.on_trial is held and self._passed > _SINGLY and self._can_spare_one(held):
            self._group.on_trial = None

    def accuse(self, held: Held) -> None:
        """Its handler is stuck, and the process will be ended: count this attempt while we can."""
        self.accusations.put(held)

    async def _record_accusations(self, batch: list[Held]) -> None:
        running = [held.delivery for held in batch if held.stage is RUNNING]
        await self._dispatcher.contact.record_attempts({d: d.attempts + 1 for d in running})

    def acquit(self, held: Held) -> None:
        """It must try again, but the process lived: put its true count back."""
        held.charged = False
        self.outbox.put((held, False))

    async def _record(self, batch: list[tuple[Held, bool]]) -> None:
        record = self._dispatcher.contact.record_attempts
        for held, charge in batch:
            if self._group.on_trial is not held:
                continue
            if not charge:
                await record({held.delivery: held.delivery.attempts})
                if self._group.on_trial is held:
                    self._group.end_trial()
                continue
            block = [held, *self._next_block(held)]
            await record({each.delivery: each.delivery.attempts + 1 for each in block})
            for each in block:
                each.charged = True
            if held.stage is OFFERED:
                held.outlet.push(held)

    def _next_block(self, first: Held) -> list[Held]:
        """Suspects to count along with `first`. A crash costs each of them one attempt, once."""
        others = (
            held
            for held in self._dispatcher.held
            if held.delivery.suspect and not held.charged and held.stage is not SETTLING
            if held is not first and self._can_spare_one(held)
        )
        size = min(self._passed - _SINGLY, _LARGEST_BLOCK) if self._can_spare_one(first) else 0
        return list(itertools.islice(others, max(size, 0)))

    def _can_spare_one(self, held: Held) -> bool:
        return not held.delivery.attempts and self._has_attempts_left(held, 2)

    def _has_attempts_left(self, held: Held, attempts: int) -> bool:
        return attempts <= self._dispatcher.retry_policy(held).max_retries

    def _convict(self, held: Held) -> None:
        dispatcher, delivery = self._dispatcher, held.delivery
        reason = (
            "the process died while handling this message, "
            f"and all {delivery.attempts} attempts failed"
        )
        dispatcher.log.log(
            logging.ERROR, "%s %s is parked: %s", type(held.message).__name__, delivery.id, reason
        )
        dispatcher.telemetry.open_span(held)
        dispatcher.telemetry.close_span(held, "failed")
        dispatcher.park(held, Failure(delivery, reason))
