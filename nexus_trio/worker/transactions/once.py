"""`ctx.once`: a record, in the program's transaction, that a handler has dealt with a message."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import trio

from ..._bridge.clock import time_is_virtual
from ..._util.errors import ConfigurationError, NexusError
from ...messenger.envelope import Envelope
from ...messenger.errors import MixedBatchError
from ...messenger.retry import root_cause
from ...messenger.sends import Key, encode_key
from ...messenger.tables import Steps, Transaction
from .records import Addition, add_all_or_none

OnceKey: TypeAlias = Key | Callable[[Any], Key]

REMEMBER_SECONDS = 7 * 86_400

#: Only the program can tell whether the transaction that saved a failed call's record was whole.
MAY_LACK_WORK = (
    "is acked, since ctx.once found its record. If the call that failed before did not roll back, "
    "or had work left after its commit, that work is missing"
)

_RECORDS_BETWEEN_PRUNES = 100

# A message without an id goes by its place: a row's number, or a stream or topic and two numbers.
# Another server gives out the same places, and so does a queue that is made anew.
_ROW = r"\d{1,20}"
_ENTRY = r"{}-\d+-\d+"


class AlreadyHandledError(NexusError):
    """`ctx.once` found its record. Let this pass: it rolls back, and the message is acked."""


class _PartlyHandledError(MixedBatchError):
    """It fails the batch, which is run again in parts, until each part is all new or all old.

    It is no `AlreadyHandledError`, or a handler that catches those would drop the new messages.
    """


def means_handled(error: BaseException) -> bool:
    return isinstance(root_cause(error), AlreadyHandledError)


class Records:
    """Those of one handler. Its calls use this from any thread.

    Two applications may have handlers of one name, so a record also names what its worker reads.
    A message gets one for each subscription, and is old if any is found. That way it stays old
    when the worker gains or loses an endpoint.
    """

    def __init__(
        self,
        handler: str,
        subscriptions: Collection[tuple[str, ...]],
        remember: float,
        *,
        takes_batch: bool,
    ) -> None:
        self._handler = handler
        self._scopes = {json.dumps([handler, *each]).encode() for each in subscriptions or [()]}
        entries = (_ENTRY.format(re.escape(name)) for each in subscriptions for name in each)
        self._place = re.compile("|".join([_ROW, *entries]))
        self._remember = min(remember, 1e12)
        self._takes_batch = takes_batch
        # The first call prunes, or a worker that is recycled often never would.
        self._since_prune = _RECORDS_BETWEEN_PRUNES
        self._virtual_clock = trio.lowlevel.current_clock() if time_is_virtual() else None

    def ids_for(self, envelopes: Sequence[Envelope], key: OnceKey) -> list[set[str]]:
        """The ids of each message's records."""
        if self._takes_batch and not (key is None or callable(key)):
            raise ConfigurationError(
                "a batch may be put together differently next time, so its key must be a function "
                "of one message: ctx.once(connection, key=lambda order: order.id)"
            )
        names = (self._name(e, key(e.message) if callable(key) else key) for e in envelopes)
        return [{_id(scope + name) for scope in self._scopes} for name in names]

    def record(
        self, messages: list[set[str]], own: set[str], transaction: Transaction
    ) -> Steps[None]:
        """`messages` is from `ids_for`. `own` has the ids that this call has recorded so far."""
        ids = sorted(id for each in messages for id in each)
        if len(set(ids)) < len(ids):
            raise _PartlyHandledError("this batch has a message or a key twice")
        self._since_prune += len(ids)
        # Twice as many as were added, since a rollback also undoes a prune.
        to_prune = 2 * self._since_prune if self._since_prune > _RECORDS_BETWEEN_PRUNES else 0
        self._since_prune = 0 if to_prune else self._since_prune
        now = time.time() + (self._virtual_clock.current_time() if self._virtual_clock else 0)
        new = Addition(self._handler, ids, self._remember, now, to_prune)
        if not (found := (yield from add_all_or_none(transaction, new))):
            own.update(ids)
        elif not own.isdisjoint(ids):
            # That record may be uncommitted, and then an ack would lose the message.
            raise ConfigurationError("ctx.once was called twice for one message or key")
        elif any(found.isdisjoint(each) for each in messages):
            raise _PartlyHandledError("some messages of this batch were handled before")
        else:
            raise AlreadyHandledError("this was handled before")

    def _name(self, envelope: Envelope, key: Key) -> bytes:
        if (raw := encode_key(key)) is not None:
            return b"key " + raw
        id = b"id " + envelope.message_id.encode(errors="surrogatepass")
        if self._place.fullmatch(envelope.message_id):
            return b"%b %.0f %b" % (id, envelope.sent_at or 0, envelope.delivery.body or b"")
        if envelope.delivery.message_id is None:
            raise ConfigurationError(
                "this message came without an id, so its redelivery could not be recognised; "
                "have its producer set one, or name it yourself: ctx.once(connection, key=...)"
            )
        return id


def _id(name: bytes) -> str:
    return hashlib.blake2b(name, digest_size=16).hexdigest()
