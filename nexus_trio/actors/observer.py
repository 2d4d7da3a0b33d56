"""A way to watch actors at work. With no observer, it costs nothing for each message."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .loops import Loop
    from .system import ActorSystem


class Observer(Protocol):
    def system_opened(self, system: ActorSystem) -> None: ...

    def event(self, event: object) -> None: ...

    def took(self, loop: Loop) -> None:
        """The loop has a new message or batch in hand."""

    def let_go(self, loop: Loop, outcome: str, error: BaseException | None = None) -> None:
        """`outcome` is handled, failed or unfinished."""

    def shutdown(self, system: ActorSystem) -> None:
        """A shutdown began, or its deadline came closer."""

    def cancelled(self, path: str) -> None: ...


#: A system reports to the observer of the task that opened it.
current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)

#: Set by a task that only takes a reading, every so many seconds. Its timer ends no deadlock.
measures_every: ContextVar[float] = ContextVar("measures_every")
