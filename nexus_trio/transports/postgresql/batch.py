"""Messages as one call of `nexus_send_batch`, which any driver can make in any transaction."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec

from ...messenger.envelope import Outgoing
from ...messenger.errors import MessageError
from ...messenger.state import Swap
from .schema import quoted

#: The SQLSTATE of a call on a connection to another database than `Address.installation`.
WRONG_DATABASE = "NX001"

#: The queue, a JSON text about the messages, their keys and bodies, and the installation.
Parameters = tuple[str, str, bytes, str | None]

_SEND_KINDS = ("text", "text", "bytea", "text")
_LONGEST_DELAY = 1e12
_to_json = msgspec.json.Encoder().encode


@attrs.frozen
class Address:
    """Where a queue is. With an `installation`, a connection to another database is refused."""

    schema: str
    queue: str
    installation: str | None = None


class Row(msgspec.Struct, gc=False):
    """A message that the server will accept, so that it cannot fail others that go with it."""

    message: Outgoing
    type: str
    headers: str

    def __len__(self) -> int:
        return len(self.message.body or b"") + len(self.message.key or b"") + len(self.headers)


def send_call(
    address: Address,
    batch: Sequence[Outgoing],
    delay: float = 0,
    placeholders: Sequence[str] = ("%s",) * 4,
) -> tuple[str, Parameters]:
    """The statement and its four parameters. `placeholders` are the driver's, such as ``$1``.

    The batch must be under 256 MiB. A missing `message_id` or `sent_at` is made by the server.
    """
    return statement(address, placeholders), parameters(address, [(delay, rows(batch))])


def swap_call(
    function: str,
    address: Address,
    swap: Swap,
    batch: Sequence[Outgoing],
    delay: float,
    placeholder: str,
) -> tuple[str, tuple[Any, ...]]:
    """The same for `nexus_swap` or `nexus_try_swap`."""
    kinds = (*_SEND_KINDS, "text", "bytea", "bytea", "float8")
    entry = (swap.name, swap.expected, swap.value, float(swap.seconds))
    values = (*parameters(address, [(delay, rows(batch))]), *entry)
    return _select(address, function, kinds, [placeholder] * len(kinds)), values


def statement(address: Address, placeholders: Sequence[str] = ("%s",) * 4) -> str:
    return _select(address, "nexus_send_batch", _SEND_KINDS, placeholders)


def _select(
    address: Address, function: str, kinds: Sequence[str], placeholders: Sequence[str]
) -> str:
    casts = (f"CAST({each} AS {kind})" for each, kind in zip(placeholders, kinds, strict=True))
    return f"SELECT {quoted(address.schema)}.{function}({', '.join(casts)})"


def rows(batch: Iterable[Outgoing]) -> list[Row]:
    """Raises `MessageError` for what the table cannot hold."""
    result: list[Row] = []
    last, name, headers = None, "", ""
    try:
        for message in batch:
            if message.headers is not last:
                last, name = message.headers, message.headers.get("type")  # type: ignore[assignment]
                name = storable(name) if isinstance(name, str) else ""
                headers = _to_json(dict(last)).decode()
            if message.message_id is not None and b"\0" in message.message_id.encode():
                raise ValueError("its message_id has a NUL")
            result.append(Row(message, name, headers))
    except (TypeError, ValueError) as error:
        raise MessageError(f"PostgreSQL cannot store the message: {error}") from None
    return result


def parameters(address: Address, runs: Iterable[tuple[float, Iterable[Row]]]) -> Parameters:
    """Each run is a delay in seconds, and the messages that have it."""
    described, pieces, start = [], [], 0
    for delay, run in runs:
        delay = storable_delay(delay)
        for row in run:
            message = row.message
            key, body = message.key, message.body
            described.append((
                row.type, row.headers, message.message_id, message.sent_at, delay, start,
                None if key is None else len(key), None if body is None else len(body),
            ))  # fmt: skip
            pieces.append(piece := key + (body or b"") if key else body or b"")
            start += len(piece)
    return address.queue, _to_json(described).decode(), b"".join(pieces), address.installation


def storable(name: str) -> str:
    """A type's name as a column of text can hold it. The header keeps the real one."""
    return name.replace("\0", "\ufffd")


def storable_delay(seconds: float) -> float:
    return min(max(seconds, 0), _LONGEST_DELAY)
