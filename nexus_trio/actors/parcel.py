"""Messages whose sender wants to know how they ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import trio

from .._util.errors import describe
from .errors import AskError

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from .ref import ActorRef


class Parcel:
    """A message together with the callbacks that want its outcome.

    This is all that actors know of brokers. An actor sees only `message`; its loop calls
    `start` and then exactly one of `handled`, `failed`, `unfinished` and `forwarded`.
    """

    __slots__ = ("message",)

    #: Whether the sender keeps the message. If not, one that is not handled is a dead letter.
    kept = False
    #: Whether a retry policy bounds failures on this message, so that restarts need no budget.
    retried = False
    #: The trace context to handle the message in.
    context: Context | None = None
    #: If set, it goes only in a batch of at most this many, with others that have the same.
    batch_limit: int | None = None

    def __init__(self, message: Any) -> None:
        self.message = message

    def start(self) -> bool:
        """A loop is taking the message. Return false if the sender has taken it back."""
        return True

    def handled(self) -> None:
        """The loop came round for the next message."""

    def failed(self, error: BaseException) -> None:
        """The actor raised `error`, or passed it to `ctx.fail`."""

    def failed_in_batch(self, error: BaseException, size: int) -> None:
        """A batch of `size` failed with this in it. Any of them may be the cause."""
        self.failed(error)

    def followers(self, room: int) -> Sequence[Parcel]:
        """Start up to `room` parcels that wait for this one, but may follow it in its batch."""
        return ()

    def unfinished(self) -> None:
        """A shutdown or another actor's failure cut the handling off."""

    def stranded(self, at: ActorRef[Any]) -> None:
        """The actor `at` stopped without taking the message."""

    def forwarded(self, to: ActorRef[Any]) -> bool:
        """Another actor will `start` it in turn. Return false if the sender takes it back."""
        return True


class Mark(Parcel):
    """Not a message, but news for the batch being gathered. `message` says if its wait is over."""

    __slots__ = ()

    kept = True

    def start(self) -> bool:
        return False


class Question(Parcel):
    """A message sent with `ask`, and the place for its answer."""

    __slots__ = ("_answer", "_done", "_error", "_path", "retried")

    def __init__(self, message: Any, path: str, *, retried: bool) -> None:
        self.message = message
        self.retried = retried
        self._path = path
        self._done = trio.Event()
        self._answer: Any = None
        self._error: AskError | None = None

    async def wait_answered(self) -> Any:
        await self._done.wait()
        if self._error is not None:
            raise self._error
        return self._answer

    def reply(self, answer: object) -> None:
        if self._done.is_set():
            raise RuntimeError("this message already has its reply; call ctx.reply() once")
        self._answer = answer
        self._done.set()

    def handled(self) -> None:
        self._refuse("moved on without replying; call ctx.reply(value)")

    def failed(self, error: BaseException) -> None:
        self._refuse(f"failed before replying: {describe(error)}", error)

    def unfinished(self) -> None:
        self._refuse("was cancelled before replying")

    def stranded(self, at: ActorRef[Any]) -> None:
        self._refuse("stopped before replying")

    def dropped(self) -> None:
        self._refuse("has a full mailbox, and dropped the message")

    def forwarded(self, to: ActorRef[Any]) -> bool:
        self._path = to.path
        return True

    def _refuse(self, what: str, cause: BaseException | None = None) -> None:
        if not self._done.is_set():
            self._error = AskError(f"{self._path} {what}")
            self._error.__cause__ = cause
            self._done.set()
