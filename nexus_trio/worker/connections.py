"""A producer's connections, which live in a run of Trio on a thread of their own."""

import copy
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TypeAlias, TypeVar

import trio

from .._bridge.portal import Portal, Verdict
from .._bridge.postbox import Letter, postbox_of_trio
from .._util.errors import bare, describe
from .._util.logs import Logger, duration
from ..messenger.errors import TransportError
from ..messenger.transport import Transport

logger = Logger("nexus_trio.worker")

T = TypeVar("T")
Connect: TypeAlias = Callable[[str], AbstractAsyncContextManager[Transport]]


class Connections:
    """Any thread may call it. It connects when it is first used, and again after a `close`."""

    def __init__(self, connect: Connect, timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        self._thread: _Thread | None = None

    def begin(
        self, name: str, use: Callable[[Transport], Awaitable[T]], verdict: Verdict[T]
    ) -> Letter:
        """Await `use` with that endpoint's transport. Returns how to call that off."""
        with _lock:
            if self._thread is None or not self._thread.is_open:
                self._thread = _Thread(self._connect, self._timeout)
            return self._thread.portal.begin(partial(self._thread.use, name, use), verdict)

    def close(self, verdict: Verdict[None]) -> Letter:
        """What has begun goes on to its end. The verdict is given when all is closed."""
        with _lock:
            if self._thread is None or not self._thread.is_ours:
                verdict.give(None)
            else:
                self._thread.close()
                self._thread.ended.add_done_callback(lambda _: verdict.give(None))
        return lambda: None

    def abandon(self) -> None:
        """For a finalizer, which may run in any thread and so must take no lock."""
        if self._thread is not None:
            self._thread.close()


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
        self._pid = os.getpid()
        self._is_closing = False
        self.ended = Future[None]()
        ready = threading.Event()
        # A daemon, so that a producer that is never closed does not hold up the exit.
        self.thread = threading.Thread(
            target=self._run, args=(ready,), name="nexus-trio producer", daemon=True
        )
        self.thread.start()
        ready.wait()
        _threads.add(self)

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()  # a server written in C may fork without telling Python

    @property
    def is_open(self) -> bool:
        return self.is_ours and not self._is_closing

    def close(self) -> None:
        if self.is_open:
            self._is_closing = True
            self._post(self._closing.set)

    # In the thread

    def _run(self, ready: threading.Event) -> None:
        try:
            trio.run(self._serve, ready)
        finally:
            self._is_closing = True
            _threads.discard(self)
            self.ended.set_result(None)

    async def _serve(self, ready: threading.Event) -> None:
        self._post = postbox_of_trio().post
        async with trio.open_nursery() as self._holders:
            async with trio.open_nursery() as sends:
                self.portal = Portal(sends)
                ready.set()
                await self._closing.wait()
            self._holders.cancel_scope.cancel()

    async def use(self, name: str, use: Callable[[Transport], Awaitable[T]]) -> T:
        with trio.move_on_after(self._timeout):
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
    for each in (threads := [each for each in list(_threads) if each.is_ours]):
        each.close()
    for each in threads:
        each.thread.join()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(
    before=_end_all, after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
)
