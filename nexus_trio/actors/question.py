"""A message sent with `ask`. The asker is its source, and so hears if no reply can come."""

from typing import Any

import trio

from .._util.errors import describe
from .errors import AskError
from .inbox import Inbox, PlainTracked, Source


class Question(PlainTracked):
    __slots__ = ("_answer", "_done", "_error", "failures_limited", "path")

    def __init__(self, message: Any, path: str, *, failures_limited: bool) -> None:
        super().__init__(message, _ASKER)
        self.failures_limited = failures_limited
        #: Of the actor that has it.
        self.path = path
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

    def refuse(self, what: str, cause: BaseException | None = None) -> None:
        if not self._done.is_set():
            self._error = AskError(f"{self.path} {what}")
            self._error.__cause__ = cause
            self._done.set()


class _Asker(Source[Question]):
    def reply(self, item: Question, value: object) -> bool:
        item.reply(value)
        return True

    def handled(self, item: Question) -> None:
        item.refuse("moved on without replying; call ctx.reply(value)")

    def failed(self, item: Question, error: BaseException, in_hand: int) -> None:
        item.refuse(f"failed before replying: {describe(error)}", error)

    def unfinished(self, item: Question) -> None:
        item.refuse("was cancelled before replying")

    def forwarded(self, item: Question, to: Inbox) -> bool:
        item.path = to.path
        return True

    def undelivered(self, item: Question, at: Inbox) -> None:
        item.refuse("stopped before replying")


_ASKER = _Asker()
