"""One call's use of `ctx.once`, and the rollback of a transaction that it fails and leaves open.

A later commit on that connection would save the record with half of the work, and the message
would count as handled. By the time a call has failed, a pool may have given its connection to
another. So `once` leaves a mark in the transaction, and only one with that mark is rolled back.
"""

import itertools
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from ..._util.errors import NexusError
from ..._util.logs import Logger
from ...messenger.retry import root_cause
from ...messenger.tables import Steps, Transaction
from .drivers import ROLL_BACK, is_async, perform_any
from .once import Records
from .records import has_mark, may_have_mark

logger = Logger("nexus_trio.worker")

_marks = itertools.count(1)

# In these, a connection goes by its `id`, so that they keep none alive.
_latest_users: "WeakValueDictionary[int, Recording]" = WeakValueDictionary()
# The mark of the last call that failed on each, in case `roll_back` could not reach it.
_failed_marks: OrderedDict[int, int] = OrderedDict()
_MOST_CONNECTIONS = 10_000


class _RolledBackError(NexusError):
    """The rollback has undone this call's writes too, so it must start again."""


def means_start_again(error: BaseException) -> bool:
    return isinstance(root_cause(error), _RolledBackError)


class Recording:
    def __init__(self, records: Records, handler: str) -> None:
        self._records = records
        self._handler = handler
        self._mark = next(_marks)
        self._ids: set[str] = set()
        #: With each connection as the program gave it.
        self._used: dict[int, tuple[object, Transaction]] = {}

    def record(
        self, messages: list[set[str]], connection: object, transaction: Transaction
    ) -> Steps[None]:
        _latest_users[key := id(transaction.raw)] = self
        if (mark := _failed_marks.get(key)) is not None:
            if was_left_open := (yield from has_mark(mark, transaction)):
                yield from self._roll_back(transaction)
            _failed_marks.pop(key, None)
            if was_left_open:
                raise _RolledBackError("an earlier call had left this transaction open")
        self._used[key] = connection, transaction
        yield from self._records.record(messages, self._ids, self._mark, transaction)

    def note_failure(self) -> bool:
        """The call has failed. True if there is something for `roll_back` to look at."""
        for key in self._used:
            if _latest_users.get(key) is self:
                _failed_marks[key] = self._mark
                if len(_failed_marks) > _MOST_CONNECTIONS:
                    _failed_marks.popitem(last=False)
        return any(map(self._may_be_open, self._used))

    async def roll_back(self, *, can_await: bool = True) -> None:
        for key, (connection, transaction) in self._used.items():
            if not self._may_be_open(key) or (is_async(connection) and not can_await):
                continue
            # On SQLite the transaction may be another's, and a session would then begin a new one.
            probed = transaction.raw if transaction.dialect == "SQLite" else connection
            with suppress(Exception):  # it may be another thread's; then its next call does this
                if await perform_any(probed, partial(has_mark, self._mark)):
                    await perform_any(connection, self._roll_back)

    def roll_back_in_thread(self) -> None:
        next(self.roll_back(can_await=False).__await__(), None)

    def _may_be_open(self, key: int) -> bool:
        return may_have_mark(self._used[key][1]) and _latest_users.get(key) is self

    def _roll_back(self, transaction: Transaction) -> Steps[None]:
        yield ROLL_BACK, ()
        logger.warning(
            "%s: a call failed after ctx.once and left its transaction open, so that was rolled "
            "back. Put the transaction in a `with` block, which does so at once",
            self._handler,
        )
