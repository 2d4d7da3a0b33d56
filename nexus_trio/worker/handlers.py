"""The actor that runs a handler: one loop over its mailbox for each unit of concurrency."""

import inspect
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from types import TracebackType
from typing import Any

import attrs
import trio

from .._bridge.gil import share_the_gil
from .._bridge.turns import thread_turn
from .._util.errors import ConfigurationError
from ..actors.system import ActorContext
from ..lifecycle.watchdog import recycle
from ..messenger.receiver.group import ReceiverGroup
from .context import HandlerContext
from .metrics import Measurements
from .options import HandlerOptions
from .progress import Progress
from .sending import Sender
from .signatures import Signature, name_of
from .timeouts import HandlerTimeoutError, Slot, Timekeeper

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
                f"such as list[{self.signature.types[0].__name__}]"
            )

    async def __call__(self, ctx: ActorContext[Any], resources: RunResources) -> None:
        run = _Run(self, ctx, resources)
        ctx.nursery.start_soon(run.timekeeper.run, ctx.nursery, name=f"{ctx.self.path} timeouts")
        with nullcontext() if self.signature.is_async else share_the_gil():
            async with trio.open_nursery() as slots:
                for number in range(self.options.concurrency):
                    slots.start_soon(run.work, name=f"{ctx.self.path} slot {number + 1}")


class _Run:
    def __init__(self, handler: Handler, ctx: ActorContext[Any], resources: RunResources) -> None:
        self._handler = handler
        self._options = handler.options
        self._ctx = ctx
        self._resources = resources
        self._threads = trio.CapacityLimiter(handler.options.concurrency)
        self._next_turn = -math.inf
        self._durations = resources.measurements.durations_for(ctx.self.path.rpartition("/")[2])
        self.timekeeper = Timekeeper(self._overdue, self._stuck)

    async def work(self) -> None:
        ctx, options, slot = self._ctx, self._options, Slot()
        self.timekeeper.slots.append(slot)
        self._resources.progress.slots.append(slot)
        messages = (
            ctx.batches(options.batch_size or DEFAULT_BATCH_SIZE, options.batch_wait)
            if self._handler.signature.takes_batch
            else aiter(ctx)
        )
        while True:
            with trio.CancelScope() as slot.scope:
                try:
                    return await self._call_for_each(messages, slot)
                except BaseException as cancelled:
                    where = _where_it_waited(cancelled)
                    raise
            if slot.deadline < math.inf:  # or else the call ended just in time
                if self._durations is not None:
                    self._durations.add(slot.deadline - options.timeout, trio.current_time())
                slot.deadline = math.inf
                error = HandlerTimeoutError(f"it took more than {options.timeout:g} s")
                ctx.fail(error.with_traceback(where))
                del error
            del where  # a traceback keeps its frames, and they keep the message

    async def _call_for_each(self, messages: AsyncIterator[Any], slot: Slot) -> None:
        call, timekeeper, timeout = self._make_call(slot), self.timekeeper, self._options.timeout
        now, limited = trio.lowlevel.current_clock().current_time, self._options.rate_limit
        async for message in messages:
            if limited and not await self._wait_turn(slot, limited):
                self._ctx.release()
                continue
            slot.deadline = (began := now()) + timeout
            if timekeeper.dormant:
                timekeeper.wake(slot.deadline)
            try:
                await call(message)
            except Exception as error:
                self._ctx.fail(error)
            except BaseExceptionGroup as group:  # one of its tasks raised as it was cancelled
                _, failures = group.split(trio.Cancelled)
                if not isinstance(failures, Exception):
                    raise
                self._ctx.fail(failures)  # the cancellation comes again by itself
            slot.deadline = math.inf
            if self._durations is not None:
                self._durations.add(began, now())
            del message  # or each idle slot would keep its last one, which no cap counts

    def _make_call(self, slot: Slot) -> Callable[[Any], Awaitable[object]]:
        """Only what this handler needs, so that a plain one is called with nothing in between."""
        signature = self._handler.signature
        call = self._handler.function if signature.is_async else partial(self._call_in_thread, slot)
        if not signature.takes_context:
            return call

        async def call_with_context(message: Any) -> None:
            resources = self._resources
            context = HandlerContext(resources.group.in_hand(), resources.state, resources.sender)
            await call(message, context)
            if context.unconfirmed:
                raise RuntimeError(
                    "the handler returned before its send did: `await ctx.send(...)`"
                )

        return call_with_context

    async def _call_in_thread(self, slot: Slot, *arguments: Any) -> None:
        # Not through Trio, which refuses a bare coroutine, and keeps an error in a reference cycle.
        results: list[Any] = []
        errors: list[BaseException] = []

        def call() -> None:
            slot.thread = threading.get_ident()
            try:
                results.append(self._handler.function(*arguments))
            except BaseException as error:
                errors.append(error)

        slot.in_thread = True
        try:
            async with thread_turn():
                await trio.to_thread.run_sync(
                    call, limiter=self._threads, thread_name=self._ctx.self.path
                )
        finally:
            slot.in_thread = False
        if errors:
            raise errors.pop()
        result = results.pop()
        if inspect.isawaitable(result):  # a plain decorator around an async function
            await result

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
        if not slot.in_thread:
            self._recycle(slot, "and ignores cancellation")

    def _recycle(self, slot: Slot, how: str) -> None:
        self._resources.group.report_stuck(slot.task)
        name, timeout = name_of(self._handler.function), self._options.timeout
        reason = f"{name} is over its timeout of {timeout:g} s, {how}"
        recycle(self._ctx.system, reason, self._resources.recycle_timeout)


def _where_it_waited(cancelled: BaseException) -> TracebackType | None:
    """A nursery's own traceback ends at its `async with`, so take that of a task in it."""
    while isinstance(cancelled, BaseExceptionGroup):
        cancelled = cancelled.exceptions[0]
    return cancelled.__traceback__
