"""Knowing whether the broker is there, from how the calls to it go."""

from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

import trio

from ..._util.errors import describe
from ..transport import Receiver

P = ParamSpec("P")
T = TypeVar("T")

#: A call that has had no answer for this long counts as failing.
SILENCE_SECONDS = 15


class Contact:
    """The receiver's calls, each leaving a note until the same kind of call next goes through."""

    def __init__(self, receiver: Receiver) -> None:
        self._errors: dict[str, str] = {}
        self._under_way: dict[object, tuple[str, float]] = {}
        self.get = self._noting("fetch", receiver.get)
        self.ack = self._noting("ack", receiver.ack)
        self.reject = self._noting("park", receiver.reject)
        self.release = self._noting("hand back", receiver.release)
        self.renew = self._noting("renew leases", receiver.renew)
        self.record_attempts = self._noting("count an attempt", receiver.record_attempts)

    def trouble(self) -> str | None:
        """What is wrong now, in words."""
        for what, error in self._errors.items():
            return f"cannot {what}: {error}"
        for what, since in self._under_way.values():
            if (seconds := trio.current_time() - since) >= SILENCE_SECONDS:
                return f"cannot {what}: no answer for {seconds:.0f} s"
        return None

    def _noting(self, what: str, call: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        async def noted(*args: P.args, **kwargs: P.kwargs) -> T:
            self._under_way[token := object()] = (what, trio.current_time())
            try:
                result = await call(*args, **kwargs)
            except Exception as error:
                self._errors[what] = describe(error)
                raise
            finally:
                del self._under_way[token]
            # The others are tried until they go through, but these two may never be needed again.
            for settled in (what, "renew leases", "count an attempt"):
                self._errors.pop(settled, None)
            return result

        return noted
