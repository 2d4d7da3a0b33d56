"""What the parent says to a worker. Each is a line of JSON on their socket, as reports are."""

import msgspec

from ..settings import Settings


class Start(msgspec.Struct, tag=True):
    settings: Settings
    parent: int


class Go(msgspec.Struct, tag=True):
    """Begin to fetch."""


class Recycle(msgspec.Struct, tag=True):
    reason: str


Order = Start | Go | Recycle


def line_of(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"
