"""One call of a handler: its context, its middleware, and for a plain `def` its thread."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack
from contextvars import Context, copy_context
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

import trio

from .._bridge.hosted import HostedLoop, call_has_work_under_way
from .._bridge.turns import out_of_turn, thread_turn
from .context import HandlerContext
from .isolation import Isolated
from .middleware import Middleware, enter_in_thread, enter_on_loop, entered_on, is_known_async
from .signatures import Signature
from .timeouts import Slot
from .transactions.left_open import KeptConnection, current_task_or_thread

#: Takes a message or a batch.
Call: TypeAlias = Callable[[Any], Coroutine[Any, Any, object]]


def stays_in_thread(signature: Signature, middleware: Sequence[Middleware]) -> bool:
    """Whether `Caller.call_in_thread` is all of a call."""
    return not signature.is_async and not any(map(is_known_async, middleware[:1]))


class Caller:
    """Calls one handler for one of its slots.

    For a plain `def` it runs on Trio, and `host` is the loop of the async parts, if that differs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        middleware: Sequence[Middleware],
        make_context: Callable[[], HandlerContext[Any]],
        slot: Slot,
        thread_name: str,
        host: HostedLoop | None,
        kept: KeptConnection | None,
    ) -> None:
        self._kept = kept
        self._host = host
        self._function = function
        self._signature = signature
        self._make_context = make_context
        self._slot = slot
        self._thread_name = thread_name
        self._own_thread = trio.CapacityLimiter(1)  # so that it never waits for the program's
        self._on_loop = middleware
        if not signature.is_async:
            self._on_loop = list(takewhile(is_known_async, middleware))
        self._in_thread = middleware[len(self._on_loop) :]
        if host is not None:
            self._on_loop = [entered_on(host, each) for each in self._on_loop]
            self._in_thread = [entered_on(host, each) for each in self._in_thread]

    def choose(self) -> Call:
        """Only what this handler needs, so that a plain one is called with nothing in between."""
        if self._signature.is_async and self._signature.context is None and not self._on_loop:
            return self._function
        call = self._with_middleware if self._on_loop else self._call
        return call if self._kept is None else partial(self._rolling_back, self._kept, call)

    async def _rolling_back(self, kept: KeptConnection, call: Call, message: Any) -> Any:
        """Around the middleware too, since that may be what ends the transaction."""
        kept.note_call()
        try:
            return await call(message)
        except GeneratorExit:
            raise  # nothing can be awaited now
        except BaseException:
            if not self._signature.is_async:
                if kept.is_left_open_by(self._slot.thread):
                    with trio.CancelScope(shield=True):  # also for a call that has timed out
                        await self.to_thread(kept.roll_back_blocking)
            elif kept.is_left_open_by(current_task_or_thread()) and not call_has_work_under_way():
                await kept.roll_back()
            raise

    async def _with_middleware(self, message: Any) -> Any:
        ctx, result = self._make_context(), None
        async with AsyncExitStack() as stack:
            await enter_on_loop(stack, self._on_loop, message, ctx)
            result = await self._call(message, ctx)
        ctx.require_confirmed()
        return result

    async def _call(self, message: Any, ctx: HandlerContext[Any] | None = None) -> Any:
        ctx = ctx or self._make_context()
        if self._signature.is_async:
            result = await self._signature.bind(self._function, message, ctx)()
        elif self._in_thread:
            result = await self.to_thread(
                lambda: self._with_sync_middleware(copy_context(), message, ctx)
            )
        else:
            result = await self.to_thread(self._signature.bind(self._function, message, ctx))
            if inspect.isawaitable(result):
                result = await self._await(result)  # a plain decorator around an async function
        ctx.require_confirmed()
        return result

    async def _await(self, result: Awaitable[object]) -> object:
        return await (result if self._host is None else self._host.start(lambda: result).wait())

    def call_in_thread(self, context: Context, message: Any) -> Any:
        """A whole call, for a handler that `stays_in_thread`."""
        if (kept := self._kept) is not None:
            kept.note_call()
        try:
            return self._with_sync_middleware(context, message, self._make_context())
        except BaseException:
            if kept is not None and kept.is_left_open_by(threading.get_ident()):
                kept.roll_back_blocking()
            raise

    def _with_sync_middleware(
        self, context: Context, message: Any, ctx: HandlerContext[Any]
    ) -> Any:
        """The handler, inside the middleware that belongs to its thread."""
        call, result = self._signature.bind(self._function, message, ctx), None
        on_loop = partial(self._from_thread, context)
        with ExitStack() as stack:
            enter_in_thread(stack, self._in_thread, message, ctx, context, on_loop)
            if inspect.isawaitable(result := context.run(call)):
                result = on_loop(self._await, result)
            ctx.require_confirmed()
        ctx.require_confirmed()  # middleware may have swallowed that error
        return result

    async def to_thread(self, call: Callable[[], Any]) -> Any:
        # Not through Trio, which refuses a bare coroutine, and keeps an error in a reference cycle.
        results: list[Any] = []
        errors: list[BaseException] = []

        def run() -> None:
            self._slot.thread = threading.get_ident()
            try:
                results.append(call())
            except BaseException as error:
                errors.append(error)

        self._slot.in_thread = True
        try:
            async with thread_turn():
                await trio.to_thread.run_sync(
                    run, limiter=self._own_thread, thread_name=self._thread_name
                )
        finally:
            self._slot.in_thread = False
        if errors:
            raise errors.pop()
        return results.pop()

    def _from_thread(
        self, context: Context, function: Callable[..., Awaitable[Any]], *arguments: Any
    ) -> Any:
        async def call() -> Any:
            await trio.lowlevel.cancel_shielded_checkpoint()  # so that it has a second step
            return await function(*arguments)

        async def on_loop() -> Any:
            self._slot.in_thread = False  # a timeout can cancel this part
            try:
                async with out_of_turn():
                    request = context.run((coroutine := call()).send, None)
                    return await Isolated(context, coroutine, request)
            finally:
                self._slot.in_thread = True

        return trio.from_thread.run(on_loop)
