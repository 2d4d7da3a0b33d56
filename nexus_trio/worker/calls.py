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

from .._bridge.hosted import HostedLoop
from .._bridge.turns import out_of_turn, thread_turn
from .context import HandlerContext
from .isolation import Isolated
from .middleware import Middleware, enter_in_thread, enter_on_loop, entered_on, is_known_async
from .signatures import Signature
from .timeouts import Slot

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
    ) -> None:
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
        if self._on_loop:
            return self._with_middleware
        if self._signature.is_async and self._signature.context is None:
            return self._function
        return self._call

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
            result = await self.to_thread(lambda: self.call_in_thread(copy_context(), message, ctx))
        else:
            result = await self.to_thread(self._signature.bind(self._function, message, ctx))
            if inspect.isawaitable(result):
                result = await self._await(result)  # a plain decorator around an async function
        ctx.require_confirmed()
        return result

    async def _await(self, result: Awaitable[object]) -> object:
        return await (result if self._host is None else self._host.start(lambda: result).wait())

    def call_in_thread(
        self, context: Context, message: Any, ctx: HandlerContext[Any] | None = None
    ) -> Any:
        """The handler, inside the middleware that belongs to its thread."""
        ctx, result = ctx or self._make_context(), None
        call = self._signature.bind(self._function, message, ctx)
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
