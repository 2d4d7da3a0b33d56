"""A little state that all clients of a queue share: for unique messages, schedules and the like."""

import abc
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import trio

from .._util.errors import ConfigurationError, NexusError
from .delays import LONGEST_WAIT
from .envelope import Outgoing

FOR_GOOD = LONGEST_WAIT
_PRUNE_SECONDS = 10


class Swap(NamedTuple):
    """Set an entry for `seconds`, if it has the `expected` value. `None` expects no entry."""

    name: str
    expected: bytes | None
    value: bytes
    seconds: float


class SharedState(abc.ABC):
    """Named entries that expire. They belong to one queue, and each name is short and ASCII."""

    @abc.abstractmethod
    async def read(self, names: Sequence[str]) -> list[bytes | None]:
        """An entry that has expired is absent."""

    @abc.abstractmethod
    async def write(self, entries: Mapping[str, bytes], seconds: float) -> None: ...

    @abc.abstractmethod
    async def swap(self, swap: Swap, batch: Sequence[Outgoing] = (), delay: float = 0) -> bool:
        """Returns whether it was made. If so, `batch` was queued in the same atomic step."""

    async def wait(self, seconds: float) -> None:
        """Return when `read` is worth calling again. State that hears of writes waits for one."""
        await trio.sleep(seconds)

    async def prune(self) -> bool:
        """Delete some of what has expired, and say whether there may be more. Workers call it."""
        return False


def state_of(receiver: object) -> SharedState | None:
    """`Receiver` is a protocol, so one may have no `state`, or a `state` of its own."""
    return state if isinstance(state := getattr(receiver, "state", None), SharedState) else None


async def keep_pruning(state: SharedState) -> None:
    while True:
        with suppress(NexusError):  # the worker's other calls report an outage
            while await state.prune():  # noqa: ASYNC110
                await trio.sleep(0.01)  # senders need the lock too
        await state.wait(_PRUNE_SECONDS)


def entry_name(kind: str, value: bytes) -> str:
    """No `value` can name an entry of another kind, whoever chose it."""
    return f"{kind}:{hashlib.blake2b(value, digest_size=16).hexdigest()}"


def no_state(feature: str, broker: str) -> ConfigurationError:
    return ConfigurationError(
        f"{feature} needs a broker that keeps shared state, and {broker} keeps none; "
        "use SQLite, PostgreSQL or Redis. An outbox can take schedules and unique messages there"
    )
