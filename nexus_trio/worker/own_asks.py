"""A handler that asks its own worker must not wait for a reply that this worker holds back."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import trio

from .._util.logs import Logger
from .._util.nurseries import open_plain_nursery
from ..actors.errors import DeadlockError
from ..actors.system import ActorSystem
from ..messenger.asks import Ask
from ..messenger.envelope import Envelope
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.retry import RetryAfter
from ..messenger.transport import Transport
from .options import HandlerOptions

logger = Logger("nexus_trio.worker")

#: How long a worker that is stopping waits for another to answer.
_PATIENCE_SECONDS = 3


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

    def __init__(
        self, endpoints: Mapping[str, Transport], group: ReceiverGroup, system: ActorSystem
    ) -> None:
        self._endpoints = endpoints
        self._group = group
        self._system = system
        self.answerers: dict[type, Answerer] = {}
        self._waits: list[_Wait] = []

    @asynccontextmanager
    async def waiting(
        self, asker: Answerer, envelopes: Sequence[Envelope], ask: Ask
    ) -> AsyncIterator[None]:
        """`envelopes` are the caller's, and stand for its call."""
        if (transport := self._endpoints.get(ask.endpoint)) is None:
            yield
            return
        with self._no_deadlock(asker, envelopes, ask), self._group.making_way(transport, ask):
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._give_up_at_a_stop, asker, ask)
                yield
                nursery.cancel_scope.cancel()

    async def _give_up_at_a_stop(self, asker: Answerer, ask: Ask) -> None:
        """The next worker starts only when this one has ended, and may be the only one."""
        with self._system.on_shutdown((stopping := trio.Event()).set):
            await stopping.wait()
        while any(each.message_id == ask.id for each in self._group.running()):  # noqa: ASYNC110
            await trio.sleep(0.1)
        await trio.sleep(_PATIENCE_SECONDS)
        logger.warning(
            "%s waits for a reply that this worker cannot give while it stops, so its message "
            "goes back to the queue", asker.name,
        )  # fmt: skip
        raise RetryAfter(0)

    @contextmanager
    def _no_deadlock(
        self, asker: Answerer, envelopes: Sequence[Envelope], ask: Ask
    ) -> Iterator[None]:
        [message], key = ask.question.messages, ask.question.batch[0].key
        if (answerer := self.answerers.get(type(message))) is None:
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
        key: bytes | None,
    ) -> bool:
        # With several queues, the message in hand may be from another.
        held = {each.delivery.key for each in envelopes} if len(self._endpoints) == 1 else set()
        if key is not None and key in held:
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
