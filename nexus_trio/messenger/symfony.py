"""What Symfony Messenger puts on the wire, besides JSON and a `type` header."""

from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import MessageError

_STAMP = "X-Message-Stamp-"
# The second is the first in base64, which Symfony uses when the message is not UTF-8.
_PHP_ENVELOPES = (b'O:36:\\"Symfony', b'O:36:"Symfony', b"TzozNjpcIlN5bWZvbnlc")


def read_stamps(headers: Mapping[str, Any]) -> dict[str, list[Any]]:
    stamps = {}
    for name, value in headers.items():
        if name.startswith(_STAMP):
            try:
                stamps[name.removeprefix(_STAMP)] = msgspec.json.decode(value, type=list)
            except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError):
                continue  # the header itself is still there to look at
    return stamps


def refuse_php_format(body: bytes) -> None:
    if body.startswith(_PHP_ENVELOPES):
        raise MessageError(
            "the message is in PHP's own serializer format; in the producer's messenger.yaml, set "
            "this transport's serializer to messenger.transport.symfony_serializer"
        ) from None
