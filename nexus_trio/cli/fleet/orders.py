"""What the parent says to a worker. Each is a line of JSON on their socket, as reports are."""

import json
from typing import Any

import msgspec

from ..running.settings import Settings


class Start(msgspec.Struct, tag=True):
    settings: Settings
    parent: int


class Go(msgspec.Struct, tag=True):
    """Begin to fetch."""


class Recycle(msgspec.Struct, tag=True):
    reason: str


Order = Start | Go | Recycle


def line_of(message: object) -> bytes:
    """Python's own JSON, since msgspec's can carry neither infinity nor a lone surrogate."""
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def from_line(line: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind)
