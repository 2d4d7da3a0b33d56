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
from zoneinfo import ZoneInfo

import attrs
import msgspec
import trio
from cronsim import CronSim, CronSimError

from .._bridge.clock import time_is_virtual
from .._bridge.turns import thread_turn
from .._util.backoff import Backoff
from .._util.errors import ConfigurationError, describe
from .._util.logs import Logger, duration
from .._util.throttle import ThrottledLog
from ..actors.system import ActorContext
from ..messenger.errors import MessageError
from ..messenger.sends import encode_send
from ..messenger.state import FOR_GOOD, SharedState, Swap, entry_name
from ..messenger.transport import Transport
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
    expression: str
    zone: ZoneInfo
    endpoint: str

    @classmethod
    def of(
        cls, function: Callable[[datetime], object], expression: str, tz: str, endpoint: str
    ) -> "Schedule":
        try:
            zone = ZoneInfo(tz)
        except (KeyError, ValueError, TypeError, OSError):
            raise ConfigurationError(f"{tz!r} is no time zone, such as 'Europe/Paris'") from None
        try:
            next(CronSim(expression, datetime.now(zone)))
        except (CronSimError, StopIteration, AttributeError) as error:
            raise ConfigurationError(
                f"{expression!r} is no cron expression, such as '0 2 * * *': "
                f"{str(error) or 'it never falls due'}"
            ) from None
        if inspect.iscoroutinefunction(function) or not _takes_one_argument(function):
            raise ConfigurationError(
                f"the schedule {name_of(function)} must look like: "
                f"def {name_of(function)}(due: datetime) -> Message"
            )
        return cls(function, expression, zone, endpoint)

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def entry(self) -> str:
        identity = f"{module_of(self.function)}.{self.name} {self.expression} {self.zone}"
        return entry_name("schedule", identity.encode())

    # Times are seconds since the epoch. A `datetime` in a repeated hour compares by its digits.

    def after(self, moment: float) -> float:
        times = (due.timestamp() for due in CronSim(self.expression, self.local(moment)))
        return next((due for due in times if due > moment), math.inf)

    def latest(self, moment: float) -> float:
        """At `moment` or before."""
        earlier = CronSim(self.expression, self.local(moment // 1 + 1), reverse=True)
        due = next((t for each in earlier if (t := each.timestamp()) <= moment), -math.inf)
        while math.isfinite(due) and (later := self.after(due)) <= moment:
            due = later  # going back, the library passes over a time that a clock change moved
        return due

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, self.zone)


@attrs.frozen
class _Mark:
    """What the workers share of one schedule."""

    #: No time up to this is still to be sent.
    through: float
    last_sent: float | None = None


async def keep_schedules(
    ctx: ActorContext[Any], schedules: Sequence[tuple[Schedule, Transport]]
) -> None:
    """A behavior."""
    async with trio.open_nursery() as nursery:
        for schedule, transport in schedules:
            nursery.start_soon(_Keeper(schedule, transport).run, name=f"schedule {schedule.name}")
        with ctx.system.on_shutdown(nursery.cancel_scope.cancel):
            async for _ in ctx:
                pass
        nursery.cancel_scope.cancel()


class _Keeper:
    """Every worker tries each due time, and the one whose swap is made has sent it."""

    def __init__(self, schedule: Schedule, transport: Transport) -> None:
        self._schedule = schedule
        self._transport = transport
        self._state: SharedState = transport.require_state("a schedule")
        self._log = ThrottledLog(logger, "schedule failures")
        self._up_since = _now()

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
        schedule = self._schedule
        [old] = await self._state.read([schedule.entry])
        if old is None:  # it is new, so it has missed nothing
            await self._state.swap(self._swap(None, _Mark(self._up_since)))
            return
        mark, now = msgspec.json.decode(old, type=_Mark), _now()
        if (due := schedule.after(mark.through)) > now:
            longest = math.inf if time_is_virtual() else _LONGEST_SLEEP
            await trio.sleep(min(max(due - now, 1e-6), longest))
            return
        if due < now - _LATE_SECONDS:
            due = max(due, schedule.latest(now))
        elif due < self._up_since:
            due = max(due, schedule.latest(self._up_since))
        if not await self._send(due, old):
            await self._state.swap(self._swap(old, _Mark(due, mark.last_sent)))

    async def _send(self, due: float, old: bytes) -> bool:
        """False if this time has no message."""
        try:
            if (message := await self._make(due)) is None:
                return False
            send = encode_send(self._transport.serializer, [message])
        except (Exception, SystemExit) as error:
            return self._skip(due, error)
        try:
            await self._transport.send_encoded(
                send._replace(swaps=[self._swap(old, _Mark(due, due))])
            )
        except MessageError as error:
            return self._skip(due, error)
        return True

    async def _make(self, due: float) -> object:
        """In a thread, so that a function which blocks holds up nothing else."""
        with trio.move_on_after(_FUNCTION_SECONDS):
            async with thread_turn():
                return await trio.to_thread.run_sync(
                    self._schedule.function, self._schedule.local(due),
                    abandon_on_cancel=True, limiter=trio.CapacityLimiter(1),
                )  # fmt: skip
        raise TimeoutError(f"it took more than {duration(_FUNCTION_SECONDS)}")

    def _skip(self, due: float, error: BaseException) -> bool:
        self._log.log(
            logging.ERROR, "The schedule %s failed, and sends nothing for %s: %s",
            self._schedule.name, self._schedule.local(due).isoformat(), describe(error),
            error=error,
        )  # fmt: skip
        return False

    def _swap(self, old: bytes | None, new: _Mark) -> Swap:
        return Swap(self._schedule.entry, old, msgspec.json.encode(new), FOR_GOOD)


def _now() -> float:
    return virtual_epoch.get() + trio.current_time() if time_is_virtual() else time.time()


def _takes_one_argument(function: Callable[..., object]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(function).bind(None))
    return False
