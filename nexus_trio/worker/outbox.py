"""The actor that moves an outbox's messages, unchanged, to their broker."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs
import trio

from .._util.backoff import Backoff
from .._util.errors import describe
from .._util.logs import Logger, duration
from .._util.throttle import ThrottledLog
from ..actors.system import ActorContext
from ..messenger.envelope import Envelope, Outgoing, Tombstone, UnknownMessage
from ..messenger.errors import MessageError
from ..messenger.receiver.group import ReceiverGroup
from ..messenger.retry import UnrecoverableError
from ..messenger.serializer import Serializer
from ..messenger.transport import Transport

logger = Logger("nexus_trio.worker")

#: What an outbox's receiver makes of its messages.
UNREAD_TYPES = (UnknownMessage, Tombstone)
#: The longest that a broker may take over one batch.
FORWARD_SECONDS = 60
_BATCH_SIZE = 500


@attrs.frozen
class Unread:
    """An outbox's serializer. A worker need not know a type to pass it on."""

    writer: Serializer

    def encode(self, message: Any) -> tuple[bytes, Mapping[str, str]]:
        return self.writer.encode(message)

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> UnknownMessage:
        return UnknownMessage(headers.get("type"), body)


@attrs.frozen
class Forwarder:
    """A behavior. Its receiver keeps the order of keys, and deletes what it has handled."""

    name: str
    target: Transport
    group: ReceiverGroup
    #: What is wrong with each endpoint that an outbox cannot reach. It keeps its own entry.
    troubles: dict[str, str]

    async def __call__(self, ctx: ActorContext[Any]) -> None:
        log, failures = ThrottledLog(logger, "broker errors"), 0
        async for _ in ctx.batches(_BATCH_SIZE, 0):
            try:
                await self._forward(self.group.in_hand())
            except MessageError as error:  # the batch is halved until that message is parked
                ctx.fail(UnrecoverableError(f"{self.name!r} refuses it: {error}"))
            except Exception as error:
                ctx.release()  # an outage is no fault of the messages, however long it lasts
                self.troubles[self.name] = describe(error)
                log.log(logging.ERROR, "Could not forward to %r: %s", self.name, describe(error))
                with trio.CancelScope() as pause, ctx.system.on_shutdown(pause.cancel):
                    await trio.sleep(Backoff().after(failures := failures + 1))
            else:
                failures = 0
                self.troubles.pop(self.name, None)
        log.flush()

    async def _forward(self, envelopes: list[Envelope]) -> None:
        batch = [
            Outgoing(d.body, d.headers, d.key, each.message_id, d.sent_at)
            for each in envelopes
            for d in [each.delivery]
        ]
        with trio.move_on_after(FORWARD_SECONDS):
            return await self.target.forward(batch)
        raise TimeoutError(f"the broker did not confirm within {duration(FORWARD_SECONDS)}")
