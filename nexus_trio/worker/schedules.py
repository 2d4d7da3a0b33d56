"""Messages that are sent at set times, once for each time, however many workers run."""

import inspect
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec
import trio

from .._bridge.clock import time_is_virtual
from .._bridge.turns import thread_turn
from .._util.backoff import Backoff
from .._util.errors import ConfigurationError, describe
from .._util.logs import Logger, duration
from .._util.throttle import ThrottledLog
from ..actors.system import ActorContext
from ..messenger.errors import MessageError
from ..messenger.sends import Send, encode_send
from ..messenger.state import FOR_GOOD, Swap, entry_name
from ..messenger.transport import Transport
from .cron import Cron
from .sending import Sender
from .signatures import module_of, name_of

logger = Logger("nexus_trio.worker")

_NEW_YEAR_2030 = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
#: The time, in seconds since the epoch, at which a virtual clock stands at zero.
virtual_epoch = ContextVar("virtual_epoch", default=_NEW_YEAR_2030)

#: A worker that is further behind than this was as good as down.
_LATE_SECONDS = 60
_FUNCTION_SECONDS = 60
# The wall clock may be set, or the machine may sleep, while Trio's clock goes on as it did.
_LONGEST_SLEEP = 10


@attrs.frozen
class Schedule:
    function: Callable[[datetime], object]
    cron: Cron
    #: Where its messages go, unless their classes decide.
    to: str | None
    #: The one that keeps its main cursor.
    endpoint: str

    def __attrs_post_init__(self) -> None:
        if inspect.iscoroutinefunction(self.function) or not _takes_one_argument(self.function):
            raise ConfigurationError(
                f"the schedule {self.name} must look like: "
                f"def {self.name}(due: datetime) -> Message"
            )

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def entry(self) -> str:
        times = f"{self.cron.expression} {self.cron.zone}"
        return entry_name("schedule", f"{module_of(self.function)}.{self.name} {times}".encode())


@attrs.frozen
class _Cursor:
    """How far one schedule has got. The workers share it."""

    #: No time up to this is still to be sent, apart from the `skipped` ones.
    through: float
    last_sent: float | None = None
    #: Recent times that a worker passed over at its start. One that was up then still sends them.
    skipped: tuple[float, ...] = ()

    def has_passed(self, due: float) -> bool:
        return due <= self.through and due not in self.skipped

    def past(self, due: float, cron: Cron, *, is_sent: bool, is_main: bool = True) -> "_Cursor":
        """A main cursor that is far behind shows downtime, after which no earlier time is owed.

        That of another endpoint shows nothing by its age, since only some times may go there.
        """
        oldest = _now() - _LATE_SECONDS
        skipped = [each for each in self.skipped if each >= oldest and each != due]
        between = self.through if is_main else max(self.through, oldest)
        while oldest <= (between := cron.after(between)) < due:
            skipped.append(between)
        last_sent = max(self.last_sent or due, due) if is_sent else self.last_sent
        return _Cursor(max(self.through, due), last_sent, tuple(skipped))


@attrs.frozen
class ScheduleStatus:
    """`last` is the latest due time whose message was sent."""

    name: str
    expression: str
    tz: str
    endpoint: str
    last: datetime | None
    next: datetime


async def status_of(schedule: Schedule, transport: Transport) -> ScheduleStatus:
    [raw] = await transport.require_state("a schedule").read([schedule.entry])
    cron, last = schedule.cron, None if raw is None else _read_cursor(raw).last_sent
    return ScheduleStatus(
        schedule.name, cron.expression, str(cron.zone), schedule.endpoint,
        None if last is None else cron.local(last), cron.local(cron.after(_now())),
    )  # fmt: skip


async def keep_schedules(
    ctx: ActorContext[Any], schedules: Sequence[Schedule], sender: Sender
) -> None:
    """A behavior."""
    async with trio.open_nursery() as nursery:
        for schedule in schedules:
            nursery.start_soon(_Keeper(schedule, sender).run, name=f"schedule {schedule.name}")
        with ctx.system.on_shutdown(nursery.cancel_scope.cancel):
            async for _ in ctx:
                pass
        nursery.cancel_scope.cancel()


class _Keeper:
    """Every worker tries each due time, and the one whose swap is made has sent it."""

    def __init__(self, schedule: Schedule, sender: Sender) -> None:
        self._schedule = schedule
        self._cron = schedule.cron
        self._sender = sender
        self._state = sender.transports[schedule.endpoint].require_state("a schedule")
        self._log = ThrottledLog(logger, "schedule failures")
        self._up_since = _now()
        self._was_behind = False

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await self._send_next()
                failures = 0
            except Exception as error:
                text = "The schedule %s cannot reach its broker: %s"
                self._log.log(logging.ERROR, text, self._schedule.name, describe(error))
                await trio.sleep(Backoff().after(failures := failures + 1))

    async def _send_next(self) -> None:
        [old] = await self._state.read([self._schedule.entry])
        if old is None:  # it is new, so it has missed nothing
            await self._state.swap(self._swap(None, _Cursor(self._up_since)))
            return
        cron, cursor, now = self._cron, _read_cursor(old), _now()
        self._check_the_clock(cursor, now)
        if owed := [each for each in cursor.skipped if each >= self._up_since]:
            due = owed[0]
        elif (due := cron.after(cursor.through)) > now:
            longest = math.inf if time_is_virtual() else _LONGEST_SLEEP
            await trio.sleep(min(max(due - now, 1e-6), longest))
            return
        elif due < now - _LATE_SECONDS:
            due = max(due, cron.latest(now))
        elif due < self._up_since:
            due = max(due, cron.latest(self._up_since))
        is_sent = await self._send(due, old)
        # A send to the cursor's own endpoint has moved it already, and then this changes nothing.
        await self._state.swap(self._swap(old, cursor.past(due, cron, is_sent=is_sent)))

    def _check_the_clock(self, cursor: _Cursor, now: float) -> None:
        """Nobody knows which clock was right, and going back could send a time twice."""
        is_behind = cursor.through > now + _LATE_SECONDS
        if is_behind and not self._was_behind:
            logger.error(
                "The schedule %s sends nothing until %s, since a worker's clock has been ahead of "
                "this one. If this clock is right, rename the function to start afresh.",
                self._schedule.name, self._cron.local(self._cron.after(cursor.through)).isoformat(),
            )  # fmt: skip
        self._was_behind = is_behind

    async def _send(self, due: float, old: bytes) -> bool:
        """False if this time has no message."""
        try:
            if (message := await self._make(due)) is None:
                return False
            transport = self._sender.transports[
                name := self._sender.endpoint_for(message, self._schedule.to)
            ]
            transport.require_state("a schedule")
            send = encode_send(transport.serializer, [message])
        except (Exception, SystemExit) as error:
            return await self._skip(due, error)
        try:
            await self._send_once(name, send, due, old)
        except MessageError as error:
            return await self._skip(due, error)
        return True

    async def _send_once(self, endpoint: str, send: Send, due: float, old: bytes | None) -> None:
        """Only a cursor on the message's own endpoint can move in one step with the send."""
        transport, is_main = self._sender.transports[endpoint], endpoint == self._schedule.endpoint
        while True:
            if not is_main:
                [old] = await transport.require_state("a schedule").read([self._schedule.entry])
            if (cursor := _Cursor(0) if old is None else _read_cursor(old)).has_passed(due):
                return
            new = cursor.past(due, self._cron, is_sent=True, is_main=is_main)
            [id] = await transport.send_encoded(send._replace(swaps=[self._swap(old, new)]))
            # A worker with another time may win the swap. The caller rereads the main cursor.
            if id is not None or is_main:
                return

    async def _make(self, due: float) -> object:
        """In a thread, so that a function which blocks holds up nothing else."""
        with trio.move_on_after(_FUNCTION_SECONDS):
            async with thread_turn():
                return await trio.to_thread.run_sync(
                    self._schedule.function, self._cron.local(due),
                    abandon_on_cancel=True, limiter=trio.CapacityLimiter(1),
                )  # fmt: skip
        raise TimeoutError(f"it took more than {duration(_FUNCTION_SECONDS)}")

    async def _skip(self, due: float, error: BaseException) -> bool:
        self._log.log(
            logging.ERROR, "The schedule %s failed, and this worker sends nothing for %s: %s",
            self._schedule.name, self._cron.local(due).isoformat(), describe(error), error=error,
        )  # fmt: skip
        # It may work on another worker, so that one gets its chance before the cursor moves.
        await trio.sleep(min(self._cron.after(due) - due, _FUNCTION_SECONDS))
        return False

    def _swap(self, old: bytes | None, new: _Cursor) -> Swap:
        return Swap(self._schedule.entry, old, msgspec.json.encode(new), FOR_GOOD)


def _read_cursor(entry: bytes) -> _Cursor:
    return msgspec.json.decode(entry, type=_Cursor)


def _now() -> float:
    return virtual_epoch.get() + trio.current_time() if time_is_virtual() else time.time()


def _takes_one_argument(function: Callable[..., object]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(function).bind(None))
    return False
