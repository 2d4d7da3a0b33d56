"""Sending on the program's own connection to the queue's database."""

from collections.abc import Mapping

import attrs

from ...messenger.errors import WrongDatabaseError
from ...messenger.sends import Send
from ...messenger.state import Swap
from ...messenger.tables import Steps, Transaction, sqlstate_of
from ..commits import commit_sized
from .batch import WRONG_DATABASE, Address, send_call, swap_call

# Another database may well lack the schema or the function that would refuse the call.
_ELSEWHERE = (WRONG_DATABASE, "3F000", "42883")


@attrs.define
class PostgresqlTable:
    address: Address
    attributes: Mapping[str, str]
    max_message_size: int
    file: str | None = None

    def insert(self, transaction: Transaction, send: Send, swap: Swap | None) -> Steps[bool]:
        elsewhere = "the queue is in PostgreSQL, but the connection is to another database"
        if transaction.dialect != "PostgreSQL":
            raise WrongDatabaseError(elsewhere)
        try:
            if swap is not None:
                call = swap_call("nexus_swap", self.address, swap, send.batch, send.delay, "?")
                return (yield call) == [(True,)]
            for part, _ in commit_sized(send.batch):
                yield send_call(self.address, part, send.delay, "????")
        except Exception as error:
            if sqlstate_of(error) in _ELSEWHERE:
                raise WrongDatabaseError(elsewhere) from error
            raise
        return True
