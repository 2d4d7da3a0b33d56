"""A message's properties and headers, kept as the bytes that came.

pamqp cannot read all that a broker passes on (a binary correlation id, a timestamp in
nanoseconds), and writes back less than it reads (long names, doubles, binary text). So the fields
are only cut apart here, and a copy is made of the very same bytes.
"""

import functools
from collections.abc import Mapping
from typing import Any, Self

import attrs
from pamqp import decode, encode
from pamqp.commands import Basic

from ...messenger.errors import MessageError

_LAYOUT = [
    (name, bit, Basic.Properties.amqp_type(name)) for name, bit in Basic.Properties.flags.items()
]
_FIXED = {"octet": 1, "timestamp": 8}
PERSISTENT = b"\x02"


@attrs.define
class Properties:
    """Encoded values, by name."""

    fields: dict[str, bytes]
    headers: dict[bytes, bytes]

    @classmethod
    def split(cls, raw: bytes) -> Self:
        fields, headers, at = {}, {}, 2
        for name, kind in _present(raw[:2]):
            if kind == "table":
                size = 4 + int.from_bytes(raw[at : at + 4])
                headers = split_table(raw[at + 4 : at + size])
            else:
                size = _FIXED.get(kind) or 1 + raw[at]
                fields[name] = raw[at : at + size]
            at += size
        return cls(fields, headers)

    def join(self) -> bytes:
        table = b"".join(bytes([len(name)]) + name + value for name, value in self.headers.items())
        fields = {**self.fields, "headers": len(table).to_bytes(4) + table}
        flags = sum(bit for name, bit, _ in _LAYOUT if name in fields)
        return flags.to_bytes(2) + b"".join(fields.get(name, b"") for name, _, _ in _LAYOUT)

    def read_headers(self) -> dict[str, Any]:
        return {
            name.decode(errors="backslashreplace"): _read(value)
            for name, value in self.headers.items()
        }

    def write_headers(self, headers: Mapping[str, Any]) -> None:
        for name, value in headers.items():
            try:
                encoded = bytearray(value) if isinstance(value, bytes) else value
                self.headers[encode.short_string(name)[1:]] = encode.encode_table_value(encoded)
            except (TypeError, ValueError, OverflowError) as error:
                raise MessageError(
                    f"AMQP cannot carry the header {name!r:.100}: {error!s:.200}"
                ) from None

    def rename(self, old: bytes, new: bytes) -> None:
        if old in self.headers:
            self.headers[new] = self.headers.pop(old)


@functools.lru_cache(maxsize=64)
def _present(flags: bytes) -> list[tuple[str, str]]:
    return [(name, kind) for name, bit, kind in _LAYOUT if int.from_bytes(flags) & bit]


def split_table(raw: bytes) -> dict[bytes, bytes]:
    table, at = {}, 0
    while at < len(raw):
        value = at + 1 + raw[at]
        if raw[value] in b"SAFx":
            end = value + 5 + int.from_bytes(raw[value + 1 : value + 5])
        elif raw[value] in b"T":
            end = value + 9
        else:
            end = value + decode.embedded_value(raw[value : value + 9])[0]
        table[raw[at + 1 : value]] = raw[value:end]
        at = end
    return table


def split_tables(array: bytes) -> list[bytes]:
    """The encoded items of an array of tables, or none if it is anything else."""
    tables, at = [], 5
    while array[:1] == b"A" and array[at : at + 1] == b"F":
        tables.append(array[at : at + 5 + int.from_bytes(array[at + 1 : at + 5])])
        at += len(tables[-1])
    return tables if at == len(array) else []


def _read(encoded: bytes) -> Any:
    try:
        if encoded[0] in b"S":  # nearly all are text, for which pamqp takes three times as long
            return encoded[5:].decode()
        value = decode.embedded_value(encoded)[1]
    except UnicodeDecodeError:
        return encoded[5 if encoded[0] in b"S" else 1 :]
    except (ValueError, OverflowError, OSError, RecursionError):
        return encoded[1:]  # Python has no value for it
    return bytes(value) if isinstance(value, bytearray) else value
