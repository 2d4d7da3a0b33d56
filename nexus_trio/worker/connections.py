"""A producer's connections, which live in a run of Trio on a thread of their own."""

import copy
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TypeAlias, TypeVar

import trio

from .._bridge.portal import Portal, Verdict, wait_in_thread
from .._bridge.postbox import Callback, postbox_of_trio
from .._util.errors import bare, describe
from .._util.logs import Logger, duration
from .._util.nurseries import open_plain_nursery
from ..messenger.errors import TransportError
from ..messenger.sends import Send
from ..messenger.transport import Transport

logger = Logger("nexus_trio.worker")

T = TypeVar("T")
Connect: TypeAlias = Callable[[str], AbstractAsyncContextManager[Transport]]

#: Work that gives way to a fork first gets this long, or one fork after another would starve it.
_SECONDS_BETWEEN_FORKS = 0.1


class ForkedError(Exception):
    """The connection was closed for a fork, before the work had ended."""


class Connections:
    """Any thread may call it. It connects when it is first used, and again after a `close`."""

    def __init__(self, connect: Connect, timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        self._thread: _Thread | None = None

    def begin(
        self,
        name: str,
        use: Callable[[Transport], Awaitable[T]],
        verdict: Verdict[T],
        deadline: float | None = None,
        *,
        gives_way_to_a_fork: bool = False,
    ) -> Callback:
        """Await `use` with that endpoint's transport. Returns how to call that off.

        A fork waits for it, unless it `gives_way_to_a_fork` with a `ForkedError`.
        """
        _require_threads()
        deadline = deadline or time.monotonic() + self._timeout
        with _lock:
            if self._thread is None or not self._thread.is_open:
                self._thread = _Thread(self._connect, self._timeout)
            if gives_way_to_a_fork:
                use = partial(self._thread.until_a_fork, use)
            return self._thread.begin(name, use, verdict, deadline)

    def publish(self, name: str, send: Send) -> list[str | None]:
        """Blocks. A send that overlaps no other may be written in the calling thread."""

        async def publish(transport: Transport) -> list[str | None]:
            return await transport.send_encoded(send)

        _require_threads()
        deadline, thread = time.monotonic() + self._timeout, self._thread
        if thread and not send.swaps and (ids := thread.publish_blocking(name, send, deadline)):
            return list(ids)
        return wait_in_thread(partial(self.begin, name, publish, deadline=deadline))

    def close(self, verdict: Verdict[None]) -> Callback:
        """What has begun goes on to its end. The verdict is given when all is closed."""
        if sys.is_finalizing():  # as in a `__del__` at exit, when our thread runs no more
            verdict.give(None)
            return lambda: None
        with _lock:
            self.abandon()
            if self._thread is None or not self._thread.can_be_waited_for:
                verdict.give(None)
            else:
                self._thread.ended.add_done_callback(lambda _: verdict.give(None))
        return lambda: None

    def abandon(self) -> None:
        """For a finalizer, which may run in any thread and so must take no lock."""
        if self._thread is not None:
            self._thread.close()


def _require_threads() -> None:
    if sys.is_finalizing():
        raise TransportError("Python is exiting and has stopped its threads; send from `atexit`")


class _Attempt:
    """To connect. The sends that come meanwhile share its outcome."""

    def __init__(self) -> None:
        self.ended = trio.Event()
        self.transport: Transport | None = None
        self.error: BaseException | None = None


class _Thread:
    portal: Portal
    _holders: trio.Nursery

    def __init__(self, connect: Connect, timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        self._attempts: dict[str, _Attempt] = {}
        self._closing = trio.Event()
        self._forking = trio.Event()
        self._pid = os.getpid()
        self._is_closing = False
        #: Held during a send in the caller's own thread, which is then `_caller`.
        self._blocking = threading.Lock()
        self._caller: int | None = None
        self.ended = Future[None]()
        ready = Future[None]()
        # A daemon, so that a producer that is never closed does not hold up the exit.
        self.thread = threading.Thread(
            target=self._run, args=(ready,), name="nexus-trio producer", daemon=True
        )
        self.thread.start()
        if (error := ready.exception()) is not None:
            raise TransportError(f"the producer could not start: {describe(error)}") from error

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()  # a server written in C may fork without telling Python

    @property
    def is_open(self) -> bool:
        return self.is_ours and not self._is_closing

    @property
    def can_be_waited_for(self) -> bool:
        """Not by a signal handler that has interrupted a send, since it waits for that send."""
        return self.is_ours and self._caller != threading.get_ident()

    def close(self) -> None:
        if self.is_ours:  # once more, since a signal may have interrupted the first time
            self._is_closing = True
            self._post(self._closing.set)

    def close_for_a_fork(self) -> None:
        self.close()
        if self.is_ours:
            self._post(self._forking.set)

    def begin(
        self, name: str, use: Callable[[Transport], Awaitable[T]], verdict: Verdict[T], by: float
    ) -> Callback:
        return self.portal.begin(partial(self._use, name, use, by), verdict)

    def publish_blocking(self, name: str, send: Send, deadline: float) -> list[str] | None:
        def in_trio(function: Callable[[], Awaitable[None]]) -> None:
            wait_in_thread(partial(self.begin, name, lambda _: function(), by=deadline))

        if self._blocking.locked():
            return None
        with self._blocking:  # a signal could come between an `acquire` and its `try`
            try:
                self._caller = threading.get_ident()
                attempt = self._attempts.get(name) if self.is_open else None
                if attempt is None or (transport := attempt.transport) is None:
                    return None
                return transport.publish_blocking(send.batch, send.delay, deadline, in_trio)
            finally:
                self._caller = None

    def _wait_for_caller(self) -> None:
        if self._blocking.acquire(timeout=self._timeout):
            self._blocking.release()

    # In the thread

    def _run(self, ready: Future[None]) -> None:
        try:
            trio.run(self._serve, ready)
        except BaseException as error:
            if ready.done():
                raise
            ready.set_exception(error)  # perhaps the process can open no more files
        finally:
            self._is_closing = True
            _threads.discard(self)
            self.ended.set_result(None)

    async def _serve(self, ready: Future[None]) -> None:
        self._post = postbox_of_trio().post
        async with trio.open_nursery() as self._holders:
            async with trio.open_nursery() as sends:
                self.portal = Portal(sends)
                _threads.add(self)
                ready.set_result(None)
                await self._closing.wait()
                if self._blocking.locked():
                    await trio.to_thread.run_sync(self._wait_for_caller)
            self._holders.cancel_scope.cancel()

    async def _use(self, name: str, use: Callable[[Transport], Awaitable[T]], by: float) -> T:
        with trio.move_on_after(max(by - time.monotonic(), 0)):
            if (attempt := self._attempts.get(name)) is None:
                attempt = self._attempts[name] = _Attempt()
                self._holders.start_soon(self._hold, name, attempt)
            if not attempt.ended.is_set():
                await attempt.ended.wait()
            if attempt.transport is None:
                assert attempt.error is not None
                raise copy.copy(attempt.error)  # each its own, for the traceback
            return await use(attempt.transport)
        raise TransportError(
            f"the broker of the endpoint {name!r} did not answer within "
            f"{duration(self._timeout)}; the message may still arrive"
        )

    async def until_a_fork(
        self, use: Callable[[Transport], Awaitable[T]], transport: Transport
    ) -> T:
        async def watch() -> None:
            await trio.sleep(_SECONDS_BETWEEN_FORKS)
            await self._forking.wait()
            nursery.cancel_scope.cancel()

        async with open_plain_nursery() as nursery:
            nursery.start_soon(watch)
            result = await use(transport)
            nursery.cancel_scope.cancel()
            return result
        raise ForkedError

    async def _hold(self, name: str, attempt: _Attempt) -> None:
        try:
            async with self._connect(name) as attempt.transport:
                attempt.ended.set()
                await trio.sleep_forever()
        except Exception as error:
            attempt.error = bare(error)
            if attempt.ended.is_set():
                logger.error("The endpoint %r was closed by an error: %s", name, describe(error))
        finally:
            attempt.transport = None
            del self._attempts[name]
            attempt.ended.set()


# A forked child would get these threads' sockets, locks and SQLite files, but not the threads.
# So they end before a fork, and on each side the next send connects anew.

_threads: set[_Thread] = set()
_lock = threading.RLock()


def _end_all() -> None:
    _lock.acquire()
    for each in (threads := list(_threads)):
        each.close_for_a_fork()
    for each in threads:
        if each.can_be_waited_for:
            each.thread.join()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=_end_all, after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
)
