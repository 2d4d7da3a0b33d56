"""A slot whose calls run on the asyncio loop. Quick calls share a trip there."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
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
from .isolation import RETURNED, IsolatedOnAsyncio
from .metrics import Durations
from .options import HandlerOptions
from .timeouts import Slot

#: No call begins later than this into a trip, so a slow one holds up no other message for long.
#: It is for each slot of the handler, since each call takes longer when many share the loop.
TRIP_SECONDS = 0.01
_LONGEST_TRIP_SECONDS = 0.1
_LARGEST_TRIP = 1000


class Trip:
    """The calls for one message or batch, and for the messages that were taken ahead with it."""

    def __init__(self, first: list[Tracked], ahead: list[Tracked], envelopes: list[Envelope]):
        self.first = first
        #: The loop takes from the front, and Trio takes back from the end. Each step is atomic.
        self.ahead = deque(ahead)
        self.envelopes = envelopes
        #: When each call began, by Trio's clock. Only the last may be unfinished.
        self.starts: list[float] = []
        self.seconds = 0.0
        #: Of the first call. A message that waits for a reply is never taken ahead.
        self.result: object = None


class Relay:
    """`call` stands in for the handler on Trio's side.

    A trip to the loop costs as much as twenty quick calls. So it takes along a few more waiting
    messages than the last trip's speed allows, and a slow handler gets one at a time.
    """

    #: What runs on the loop for each message.
    function: Callable[[Any], Coroutine[Any, Any, object]]

    def __init__(
        self,
        host: HostedLoop,
        slot: Slot,
        options: HandlerOptions,
        group: ReceiverGroup,
        durations: Durations | None,
        *,
        takes_batch: bool,
    ) -> None:
        self._host = host
        self._slot = slot
        self._options = options
        self._group = group
        self._durations = durations
        self._now = trio.lowlevel.current_clock().current_time
        self._seconds = min(
            TRIP_SECONDS * options.concurrency, _LONGEST_TRIP_SECONDS, options.timeout / 4
        )
        # A test must not depend on the machine's speed.
        self._takes_ahead = not (takes_batch or options.rate_limit or time_is_virtual())
        self._ahead = 0
        #: Those of the call that runs on the loop.
        self.envelopes: list[Envelope] = []

    # In Trio

    async def call(self, message: Any) -> object:
        """It ends as the last call did, with only that call's messages still in hand."""
        hand = current_hand.get()
        assert hand is not None
        first, ahead = hand.items.copy(), self._take_ahead(hand)
        trip = Trip(first, ahead, self._group.in_hand())
        call = self._host.start(partial(self._call_each, trip, message))
        if ahead:
            with trio.move_on_after(2 * self._seconds, shield=True):
                await call.done.wait()
            self._settle(hand, trip, len(ahead))
        try:
            await call.wait()
        finally:
            self.envelopes = []
            if not trip.starts:  # it came too late, which is no fault of the message
                self._slot.deadline = float("inf")
                hand.give_up(None)
            elif self._takes_ahead:
                fitting = len(trip.starts) * 1.25 * self._seconds / (trip.seconds or 1)
                self._ahead = int(min(max(fitting, 1), 2 * self._ahead + 2, _LARGEST_TRIP)) - 1
        return trip.result

    def _take_ahead(self, hand: Hand) -> list[Tracked]:
        if self._ahead < 1 or hand.items[0].max_batch is not None or hand.actor.observer:
            return []
        share = hand.actor.inbox.depth // self._options.concurrency
        return hand.take_ahead(min(self._ahead, share))

    def _settle(self, hand: Hand, trip: Trip, count: int) -> None:
        """Take back what has not begun. All that has is handled, apart from the last."""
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

    # On the loop

    async def _call_each(self, trip: Trip, message: Any) -> None:
        function, now, task = self.function, self._now, asyncio.current_task()
        assert task is not None
        # The loop may have been busy. In this order, a call that is being cancelled never begins.
        too_late, self._slot.deadline = self._slot.deadline, now() + self._options.timeout
        if now() >= too_late or not all(item.source.may_begin(item) for item in trip.first):
            return
        began, context = time.perf_counter(), copy_context()
        # All slots come back at the same moments, so that their acks share a trip to the broker.
        ends = began + self._seconds - began % self._seconds
        envelopes = iter(trip.envelopes)
        self.envelopes = [next(envelopes) for _ in trip.first]
        trip.starts.append(now())
        coroutine: Coroutine[Any, Any, object] = self._call_first(trip, message)
        try:
            while True:
                request = context.run(next, coroutine.__await__(), RETURNED)
                if request is not RETURNED:
                    await IsolatedOnAsyncio(context, coroutine, request)
                if task.cancelling() or time.perf_counter() > ends:
                    return
                try:
                    if not (item := trip.ahead[0]).source.may_begin(item):
                        return
                    trip.starts.append(now())
                    trip.ahead.popleft()
                except IndexError:
                    return
                self.envelopes, context = [next(envelopes)], copy_context()
                coroutine = function(item.message)
                if item.context is not None:
                    context.run(attach, item.context)
                    context.run(taken_ahead.set, item)
        finally:
            trip.seconds = time.perf_counter() - began

    async def _call_first(self, trip: Trip, message: Any) -> None:
        trip.result = await self.function(message)
