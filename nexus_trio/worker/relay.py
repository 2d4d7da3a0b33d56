"""A slot whose calls run on the asyncio loop or in a thread. Quick calls share a trip there."""

import abc
import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Generator
from contextlib import closing, suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import pairwise
from typing import Any

import trio
from opentelemetry.context import attach

from .._bridge.clock import time_is_virtual
from .._bridge.hosted import HostedLoop
from ..actors.hands import Hand, current_hand, taken_ahead
from ..actors.inbox import Tracked
from ..messenger.envelope import Envelope
from ..messenger.receiver.group import ReceiverGroup
from .calls import Call, Caller
from .isolation import RETURNED, IsolatedOnAsyncio
from .metrics import Durations
from .options import HandlerOptions
from .timeouts import Slot

#: No call begins later than this into a trip, so a slow one holds up no other message for long.
#: It is for each slot of the handler, since each call takes longer when many run side by side.
TRIP_SECONDS = 0.01
_LONGEST_TRIP_SECONDS = 0.1
_LARGEST_TRIP = 1000


def can_share_trips(options: HandlerOptions, *, takes_batch: bool) -> bool:
    """Not in virtual time, since a test must not depend on the machine's speed."""
    return not (takes_batch or options.rate_limit or time_is_virtual())


class Trip:
    """The calls for one message or batch, and for the messages that were taken ahead with it."""

    def __init__(self, first: list[Tracked], ahead: list[Tracked], envelopes: list[Envelope]):
        self.first = first
        #: The calls take from the front, and Trio takes back from the end. Each step is atomic.
        self.ahead = deque(ahead)
        #: How many were taken ahead, until Trio has settled them.
        self.unsettled = len(ahead)
        self.envelopes = envelopes
        #: When each call began, by Trio's clock. Only the last may be unfinished.
        self.starts: list[float] = []
        self.seconds = 0.0
        #: It arrived when its first message could no longer begin, which is no fault of that one.
        self.came_too_late = False
        #: Of the first call. A message that waits for a reply is never taken ahead.
        self.result: object = None


class Relay(abc.ABC):
    """`call` stands in for the handler on Trio's side.

    A trip to another thread costs as much as twenty quick calls. So it takes along a few more
    waiting messages than the last trip's speed allows, and a slow handler gets one at a time.
    """

    def __init__(
        self,
        caller: Caller,
        slot: Slot,
        options: HandlerOptions,
        group: ReceiverGroup,
        durations: Durations | None,
        shares_trips: bool,
    ) -> None:
        self._caller = caller
        self._slot = slot
        self._options = options
        self._group = group
        self._durations = durations
        self._now = trio.lowlevel.current_clock().current_time
        self._seconds = min(
            TRIP_SECONDS * options.concurrency, _LONGEST_TRIP_SECONDS, options.timeout / 4
        )
        self._shares_trips = shares_trips
        self._ahead = 0

    # In Trio

    async def call(self, message: Any) -> object:
        """It ends as the last call did, with only that call's messages still in hand."""
        hand, patience = current_hand.get(), None
        assert hand is not None
        first, ahead = hand.items.copy(), self._take_ahead(hand)
        trip = Trip(first, ahead, self._group.in_hand())
        self._slot.envelopes = trip.envelopes[: len(first)]
        if ahead and (nursery := hand.actor.nursery):
            patience = trio.CancelScope(deadline=self._now() + 2 * self._seconds, shield=True)
            nursery.start_soon(self._settle_when_slow, hand, trip, patience)
        try:
            await self._travel(trip, message)
        finally:
            if patience is not None:
                patience.cancel()
            self._settle(hand, trip)
            self._slot.envelopes = []
            if trip.came_too_late:
                self._slot.deadline = float("inf")
                hand.give_up(None)
            elif self._shares_trips:
                fitting = len(trip.starts) * 1.25 * self._seconds / (trip.seconds or 1)
                self._ahead = int(min(max(fitting, 1), 2 * self._ahead + 2, _LARGEST_TRIP)) - 1
        return trip.result

    @abc.abstractmethod
    def _travel(self, trip: Trip, message: Any) -> Awaitable[None]:
        """Have the other side make a call for each of `_turns`."""

    def _take_ahead(self, hand: Hand) -> list[Tracked]:
        if self._ahead < 1 or hand.items[0].max_batch is not None or hand.actor.observer:
            return []
        share = hand.actor.inbox.depth // self._options.concurrency
        return hand.take_ahead(min(self._ahead, share))

    async def _settle_when_slow(self, hand: Hand, trip: Trip, patience: trio.CancelScope) -> None:
        with patience:
            await trio.sleep_forever()
        self._settle(hand, trip)

    def _settle(self, hand: Hand, trip: Trip) -> None:
        """Take back what has not begun. All that has is handled, apart from the last."""
        count, trip.unsettled = trip.unsettled, 0
        if not count:
            return
        with suppress(IndexError):
            while True:
                trip.ahead.pop()
                count -= 1
        hand.keep_only(count)
        if starts := trip.starts[: count + 1]:
            self._slot.began = starts[-1]
            self._slot.deadline = starts[-1] + self._options.timeout
        if self._durations is not None:
            for began, ended in pairwise(starts):
                self._durations.add(began, ended)

    # On the other side

    def _turns(self, trip: Trip, message: Any) -> Generator[tuple[Context, Any], None, None]:
        """Each message that may begin, with the context to call it in. The caller closes this."""
        began, now = time.perf_counter(), self._now
        envelopes = iter(trip.envelopes[len(trip.first) :])
        # All slots come back at the same moments, so that their acks share a trip to the broker.
        ends = began + self._seconds - began % self._seconds
        trip.starts.append(now())
        try:
            yield copy_context(), message
            while time.perf_counter() <= ends:
                try:
                    source = (item := trip.ahead[0]).source
                    if not (source.may_begin(item) and source.may_follow(item)):
                        return
                    trip.starts.append(now())
                    trip.ahead.popleft()
                except IndexError:
                    return
                self._slot.envelopes, self._slot.began = [next(envelopes)], trip.starts[-1]
                context = copy_context()
                if item.context is not None:
                    context.run(attach, item.context)
                    context.run(taken_ahead.set, item)
                yield context, item.message
        finally:
            trip.seconds = time.perf_counter() - began


class ToAsyncio(Relay):
    def __init__(self, host: HostedLoop, *parts: Any) -> None:
        super().__init__(*parts)
        self._host = host
        self._function = self._caller.choose()

    def _travel(self, trip: Trip, message: Any) -> Awaitable[None]:
        return self._host.start(partial(self._call_each, trip, message)).wait()

    async def _call_each(self, trip: Trip, message: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        # The loop may have been busy. In this order, a call that is being cancelled never begins.
        too_late, self._slot.deadline = self._slot.deadline, self._now() + self._options.timeout
        if self._now() >= too_late or not all(item.source.may_begin(item) for item in trip.first):
            trip.came_too_late = True
            return
        function: Call = partial(self._call_first, trip)
        with closing(self._turns(trip, message)) as turns:
            for context, each in turns:
                coroutine, function = function(each), self._function
                request = context.run(next, coroutine.__await__(), RETURNED)
                if request is not RETURNED:
                    await IsolatedOnAsyncio(context, coroutine, request)
                if task.cancelling():
                    return

    async def _call_first(self, trip: Trip, message: Any) -> None:
        trip.result = await self._function(message)


class ToThread(Relay):
    def _travel(self, trip: Trip, message: Any) -> Awaitable[None]:
        return self._caller.to_thread(partial(self._call_each, trip, message))

    def _call_each(self, trip: Trip, message: Any) -> None:
        with closing(self._turns(trip, message)) as turns:
            trip.result = self._caller.call_in_thread(*next(turns))
            for context, each in turns:
                self._caller.call_in_thread(context, each)
