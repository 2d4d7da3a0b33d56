"""Noticing a handler that is about to wait for a reply which only its own return would allow."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..actors.errors import DeadlockError
from ..messenger.envelope import Envelope
from ..messenger.sends import Key, encode_key
from .options import HandlerOptions


class Answerer(NamedTuple):
    """A handler, by the name of its actor."""

    name: str
    options: HandlerOptions


class _Wait(NamedTuple):
    call: object
    asker: str
    answerer: str


class OwnAsks:
    """The asks that a worker's handlers have sent to the queues which it reads itself."""

    def __init__(self, endpoints: Collection[str]) -> None:
        self._endpoints = endpoints
        self.answerers: dict[type, Answerer] = {}
        self._waits: list[_Wait] = []

    @contextmanager
    def waiting(
        self,
        asker: Answerer,
        envelopes: Sequence[Envelope],
        message: object,
        endpoint: str,
        key: Key | Callable[[Any], Key],
    ) -> Iterator[None]:
        """`envelopes` are the caller's, and stand for its call."""
        answerer = self.answerers.get(type(message))
        if endpoint not in self._endpoints or answerer is None:
            yield
            return
        if self._shares_a_key(asker, envelopes, answerer, message, key):
            raise DeadlockError(
                f"{asker.name} asks with the key of the message in hand, so the question would "
                "wait for this call to end; give it another key"
            )
        self._waits.append(wait := _Wait(id(envelopes), asker.name, answerer.name))
        try:
            if answerer.name in self._stuck():
                raise DeadlockError(
                    f"{asker.name} asks {answerer.name}, whose calls all wait for replies that "
                    "none of them can give; raise its concurrency, or use send"
                )
            yield
        finally:
            self._waits.remove(wait)

    def _shares_a_key(
        self,
        asker: Answerer,
        envelopes: Sequence[Envelope],
        answerer: Answerer,
        message: object,
        key: Key | Callable[[Any], Key],
    ) -> bool:
        # With several queues, the message in hand may be from another.
        held = {each.delivery.key for each in envelopes} if len(self._endpoints) == 1 else set()
        if (raw := encode_key(key(message) if callable(key) else key)) is not None and raw in held:
            return True
        mine, theirs = asker.options.key, answerer.options.key
        if mine is None or theirs is None or (wanted := theirs(message)) is None:
            return False
        return any(mine(each.message) == wanted for each in envelopes)

    def _stuck(self) -> set[str]:
        """The handlers whose every slot waits for one of those handlers."""
        slots: Mapping[str, int] = {e.name: e.options.concurrency for e in self.answerers.values()}
        stuck = set(slots)
        while True:
            calls = {(wait.asker, wait.call) for wait in self._waits if wait.answerer in stuck}
            askers = [asker for asker, _ in calls]
            still = {name for name in stuck if askers.count(name) >= slots[name]}
            if still == stuck:
                return stuck
            stuck = still
