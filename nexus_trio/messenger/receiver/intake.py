"""One receiver as the scheduler sees it: its parts, and the messages that it holds."""

from collections.abc import Callable, Sequence
from functools import partial

import attrs
import trio

from ..._util.wakeup import Alarm, Wakeup
from ...actors.events import EventListener
from ...actors.reporting import Reporter
from ..envelope import Delivery
from ..pauses import Paused
from ..routing import MessageRouter, Target, Tellable
from ..transport import Receiver
from .broker import Broker, Request
from .config import ReceiverActorConfig
from .job import Job
from .leases import Leases
from .reader import Reader
from .reports import Reports
from .rules.retries import Timetable, can_wait_in_broker
from .rules.stages import RETURNING
from .rules.suspects import Verdict, judge
from .rules.window import Window
from .supply import Supply
from .targets import Adapter, Targets
from .telemetry import Telemetry


@attrs.frozen
class Wiring:
    """The arguments of a `ReceiverActor`."""

    receiver: Receiver
    router: MessageRouter
    config: ReceiverActorConfig
    dead_letters: Target | None
    processed_listener: Tellable | None
    events: EventListener | None
    rank: int | None


class Intake:
    def __init__(
        self,
        number: int,
        path: str,
        wiring: Wiring,
        reporter: Reporter,
        nursery: trio.Nursery,
        on_answer: Callable[["Intake", Request, list[Job], Sequence[Delivery]], None],
        on_leases_checked: Callable[["Intake", list[Job]], None],
    ) -> None:
        self.number = number
        self.path = path
        self.config = config = wiring.config
        self.rank = wiring.rank

        # What the scheduler keeps here
        self.jobs: dict[Job, None] = {}  # in the order in which they were fetched
        self.bytes = 0
        #: The end of the last fetch, which waits unread until there is room to unpack it.
        self.packed: list[Job] = []
        self.timetable = Timetable[Job]()
        self.standing_by: dict[Job, None] = {}
        self.refusing: dict[Adapter, None] = {}
        self.closed = False
        #: The messages whose replies this worker's own calls wait for: the type of each, by id.
        self.awaited: dict[str, str] = {}
        #: By an operator.
        self.paused = Paused()
        #: The types that are paused, and those whose messages could overtake them on a key.
        self.withheld_types: frozenset[str] = frozenset()

        #: The error that the fetcher has yet to raise.
        self.fatal: Exception | None = None
        self.supply = Supply()
        #: For when there is something for `Scheduler.catch_up`.
        self.timer = Alarm()
        self._changed = Wakeup()

        self.telemetry = Telemetry(reporter, wiring.receiver.attributes, wiring.events)
        log = self.telemetry.broker_log
        self.broker = Broker(wiring.receiver, partial(on_answer, self), self.telemetry.replied, log)
        self.leases = Leases(self.broker, self.jobs, partial(on_leases_checked, self), log)
        self.reports = Reports(wiring.processed_listener, log)
        self.targets = Targets(wiring.router, config, wiring.dead_letters, nursery, self.changed)
        self.reader = Reader(wiring.receiver, self.targets, config.retry_unreadable)
        self.telemetry.expect(self.targets.labels)
        self.window = Window(self.targets.pools, self.broker.abilities)

    def count(self, first: int, last: int | None = None) -> int:
        """How many messages are in the stage `first`, or in those from `first` to `last`."""
        end = (first if last is None else last) + 1
        return sum([sum(pool.counts[first:end]) for pool in self.targets.pools])

    @property
    def fullness(self) -> float:
        """How near it is to a cap, which is at 1."""
        config = self.config
        return max(len(self.jobs) / config.max_in_flight, self.bytes / config.max_bytes_in_flight)

    @property
    def is_near_cap(self) -> bool:
        """What is left of the caps is kept for handlers that have no backlog."""
        return self.fullness >= 0.75

    @property
    def is_crowded(self) -> bool:
        """Whether even a short wait should be left to the broker."""
        config = self.config
        too_many = 4 * len(self.timetable) >= config.max_in_flight - 3
        return too_many or 2 * self.bytes > config.max_bytes_in_flight

    @property
    def must_wait_for_returns(self) -> bool:
        """What goes back to a partition comes again, and later messages must not pass it."""
        return not self.broker.abilities.shares_work and self.count(RETURNING) > 0

    @property
    def room_to_unpack(self) -> int:
        read = self.bytes - sum([job.delivery.size for job in self.packed])
        return self.config.max_bytes_in_flight - read

    def withholds(self, job: Job) -> bool:
        return self.paused.everything or job.labels[1] in self.withheld_types

    def can_defer(self, job: Job) -> bool:
        return can_wait_in_broker(
            self.broker.abilities,
            broker_key=job.delivery.key is not None,
            route_key=job.route_key is not None if job.is_decoded else self.targets.has_route_keys,
        )

    def judge(self, job: Job) -> Verdict:
        return judge(
            job.ensure_history().crashes,
            job.delivery.attempts,
            job.destination.retry.max_retries,
            crashes_stored=self.broker.abilities.stores_waits,
        )

    def report_settled(
        self, request: Request, jobs: list[Job], lost: Sequence[Delivery], unrouted: int
    ) -> int:
        """Count and announce the broker's answer. Returns how many are now in the failed store."""
        telemetry, taken = self.telemetry, jobs
        if lost:
            telemetry.settled_too_late(len(gone := set(lost)))
            taken = [job for job in jobs if job.delivery not in gone]
        if request is Request.RELEASE or request is Request.DEFER:
            telemetry.released(taken if request is Request.RELEASE else [])
            return 0

        routed, others = taken, []
        if unrouted:
            routed = [job for job in taken if job.pool is not self.targets.unrouted]
            others = [job for job in taken if job.pool is self.targets.unrouted]
        self.reports.processed(len(jobs) - unrouted)
        if request is Request.ACK:
            telemetry.consumed(routed)
            telemetry.dead_lettered(others)
            return 0
        telemetry.parked(routed)
        telemetry.rejected(others)
        return len(taken)

    def changed(self) -> None:
        """There may be room to fetch, or nothing left to wait for."""
        self._changed.set()
        self.supply.room_changed()

    async def wait_changed(self) -> None:
        await self._changed.wait()

    def fail(self, error: Exception) -> None:
        """Have the fetcher raise `error`, for the actor's supervision to decide on."""
        self.fatal = error
        self.changed()
        self.supply.look_again()
