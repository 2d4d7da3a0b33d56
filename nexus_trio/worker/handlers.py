"""The actor that runs a handler: one loop over its mailbox for each unit of concurrency."""

import math
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from types import TracebackType
from typing import Any

import attrs
import trio

from .._bridge.gil import share_the_gil
from .._bridge.hosted import HostedLoop
from .._util.errors import ConfigurationError
from .._util.logs import duration
from ..actors.system import ActorContext
from ..lifecycle.watchdog import recycle
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.type_names import class_of
from .calls import Call, Caller, stays_in_thread
from .context import HandlerContext, Services
from .isolation import RETURNED, Isolated, failure_in
from .loops import explained
from .metrics import Measurements
from .middleware import Middleware
from .options import HandlerOptions
from .own_asks import Answerer, OwnAsks
from .progress import Progress
from .relay import ToAsyncio, ToThread, can_share_trips
from .sending import Sender
from .signatures import Signature, module_of, name_of
from .stacks import below_our_frames
from .timeouts import HandlerTimeoutError, Slot, Timekeeper
from .transactions.once import MAY_LACK_WORK, Records, means_handled

DEFAULT_BATCH_SIZE = 100


@attrs.frozen
class RunResources:
    """What one run of the worker gives its handlers."""

    state: Any
    sender: Sender
    group: ReceiverGroup
    recycle_timeout: float
    progress: Progress
    measurements: Measurements
    middleware: Sequence[Middleware]
    #: In lower case.
    carry_headers: Collection[str]
    #: The asyncio loop that async code runs on, unless it runs on Trio.
    host: HostedLoop | None
    remember: float
    #: Of every endpoint that its handlers may read, in this run or another.
    subscriptions: Collection[tuple[str, ...]]
    own_asks: OwnAsks


@attrs.frozen
class Handler:
    """A behavior. An error in `function` fails that message or batch, and nothing else."""

    function: Callable[..., Any]
    signature: Signature
    options: HandlerOptions

    def __attrs_post_init__(self) -> None:
        if self.options.batch_size is not None and not self.signature.takes_batch:
            raise ConfigurationError(
                f"the handler {name_of(self.function)} has a batch_size, so it must take a list, "
                f"such as list[{class_of(self.signature.types[0]).__name__}]"
            )

    def lasting_name(self, behaviors: Iterable[object]) -> str:
        """What `ctx.once` knows it by. The order of the worker's `behaviors` must not count."""
        name = self._full_name()
        if sum(isinstance(each, Handler) and each._full_name() == name for each in behaviors) == 1:
            return name
        types = sorted(class_of(each).__qualname__ for each in self.signature.types)
        return f"{name}({', '.join(types)})"

    def _full_name(self) -> str:
        return f"{module_of(self.function)}.{name_of(self.function)}"

    async def __call__(
        self, ctx: ActorContext[Any], resources: RunResources, lasting_name: str
    ) -> None:
        run = _Run(self, ctx, resources, lasting_name)
        ctx.nursery.start_soon(run.timekeeper.run, ctx.nursery, name=f"{ctx.self.path} timeouts")
        with nullcontext() if self.signature.is_async else share_the_gil():
            async with trio.open_nursery() as slots:
                for number in range(self.options.concurrency):
                    slots.start_soon(run.work, name=f"{ctx.self.path} slot {number + 1}")


class _Run:
    def __init__(
        self, handler: Handler, ctx: ActorContext[Any], resources: RunResources, lasting_name: str
    ) -> None:
        self._handler = handler
        self._options = handler.options
        self._ctx = ctx
        self._resources = resources
        self._next_turn = -math.inf
        name, signature = ctx.self.path.rpartition("/")[2], handler.signature
        self._durations = resources.measurements.durations_for(name)
        records = Records(
            lasting_name,
            resources.subscriptions,
            resources.remember,
            takes_batch=signature.takes_batch,
        )
        answerer = Answerer(name, handler.options)
        resources.own_asks.answerers |= dict.fromkeys(map(class_of, signature.types), answerer)
        self._services = Services(
            resources.sender, resources.carry_headers, records, answerer, resources.own_asks,
            trio.lowlevel.current_trio_token(), resources.host, signature.is_async,
        )  # fmt: skip
        self.timekeeper = Timekeeper(self._overdue, self._stuck)

    async def work(self) -> None:
        ctx, options, slot = self._ctx, self._options, Slot(self._services.handler.name)
        self.timekeeper.slots.append(slot)
        self._resources.progress.slots.append(slot)
        messages = (
            ctx.batches(options.batch_size or DEFAULT_BATCH_SIZE, options.batch_wait)
            if self._handler.signature.takes_batch
            else aiter(ctx)
        )
        call = self._choose_call(slot)
        while True:
            with trio.CancelScope() as slot.scope:
                try:
                    return await self._call_for_each(messages, slot, call)
                except BaseException as cancelled:
                    where = _where_it_waited(cancelled)
                    raise
            if slot.deadline < math.inf:  # or else the call ended just in time
                if self._durations is not None:
                    self._durations.add(slot.began, trio.current_time())
                slot.deadline = math.inf
                error = HandlerTimeoutError(f"it took more than {duration(options.timeout)}")
                ctx.fail(error.with_traceback(where))
                del error
            slot.began = math.inf
            del where  # a traceback keeps its frames, and they keep the message

    async def _call_for_each(self, messages: AsyncIterator[Any], slot: Slot, call: Call) -> None:
        timekeeper, timeout = self.timekeeper, self._options.timeout
        now, limited = trio.lowlevel.current_clock().current_time, self._options.rate_limit
        seen = self._resources.group.scheduler
        async for message in messages:
            if limited and not await self._wait_turn(slot, limited):
                self._ctx.release()
                continue
            slot.began = began = now()
            slot.deadline = began + timeout
            if timekeeper.dormant:
                timekeeper.wake(slot.deadline)
            context = copy_context()
            try:
                coroutine = self._replying(call, message) if seen.has_seen_asks else call(message)
                request = context.run(next, coroutine.__await__(), RETURNED)
                if request is not RETURNED:
                    await Isolated(context, coroutine, request)
            except BaseException as error:
                if (failure := failure_in(error)) is None:
                    if isinstance(error, SystemExit):  # a signal's doing, not the message's
                        self._ctx.release()
                    raise
                if means_handled(failure):
                    self._resources.group.warn_of_those_that_failed(MAY_LACK_WORK)
                else:
                    failure.with_traceback(below_our_frames(failure.__traceback__))
                    self._ctx.fail(explained(failure, self._resources.host))
                del failure
            if self._durations is not None:
                self._durations.add(slot.began, now())
            slot.began = slot.deadline = math.inf
            del message, context  # or each idle slot would keep its last, which no cap counts

    async def _replying(self, call: Call, message: Any) -> None:
        self._resources.group.reply(await call(message))

    def _choose_call(self, slot: Slot) -> Call:
        handler, each, signature = self._handler, self._resources, self._handler.signature

        def make_context() -> HandlerContext[Any]:
            envelopes = slot.envelopes or each.group.in_hand()
            return HandlerContext(envelopes, each.state, self._services)

        def caller(host: HostedLoop | None) -> Caller:
            path = self._ctx.self.path
            return Caller(
                handler.function, signature, each.middleware, make_context, slot, path, host
            )

        shares_trips = can_share_trips(self._options, takes_batch=signature.takes_batch)
        parts = slot, self._options, each.group, self._durations, shares_trips
        if each.host is not None and signature.is_async:
            return ToAsyncio(each.host, caller(None), *parts).call
        if shares_trips and stays_in_thread(signature, each.middleware):
            return ToThread(caller(each.host), *parts).call
        return caller(each.host).choose()

    async def _wait_turn(self, slot: Slot, rate: float) -> bool:
        """Space the calls evenly. False if the message should go back instead."""
        turn = max(self._next_turn, trio.current_time())
        self._next_turn = turn + 1 / rate
        if turn <= trio.current_time():
            return True
        slot.waits_its_turn = True
        with trio.CancelScope() as wait, self._ctx.system.on_shutdown(wait.cancel):
            await trio.sleep_until(turn)
        slot.waits_its_turn = False
        return not wait.cancelled_caught and self._resources.group.may_start()

    def _overdue(self, slot: Slot) -> None:
        if slot.in_thread:
            self._recycle(slot, "in a thread that cannot be cancelled")

    def _stuck(self, slot: Slot) -> None:
        if slot.in_thread:
            return
        if not self._resources.progress.loop_is_blocked:
            self._recycle(slot, "and ignores cancellation")
        elif slot.has_the_loop:
            self._recycle(slot, "and blocks the asyncio loop")
        else:
            self._recycle(slot, "behind other code that blocks the asyncio loop", to_blame=False)

    def _recycle(self, slot: Slot, how: str, *, to_blame: bool = True) -> None:
        if to_blame:
            self._resources.group.report_stuck(slot.task)
        name, timeout = name_of(self._handler.function), self._options.timeout
        reason = f"{name} is over its timeout of {duration(timeout)}, {how}"
        recycle(self._ctx.system, reason, self._resources.recycle_timeout)


def _where_it_waited(cancelled: BaseException) -> TracebackType | None:
    """A nursery's own traceback ends at its `async with`, so take that of a task in it."""
    while isinstance(cancelled, BaseExceptionGroup):
        cancelled = cancelled.exceptions[0]
    return below_our_frames(cancelled.__traceback__)
