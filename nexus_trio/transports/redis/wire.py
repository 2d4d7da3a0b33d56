"""A message as Symfony writes it in a stream entry's `message` field."""

import base64
import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from ...messenger.envelope import Delivery, Outgoing
from ...messenger.errors import MessageError
from ..plain_headers import TOMBSTONE, headers_for, key_in

#: The body travels in a JSON string, so one that is not UTF-8 is encoded, and marked with this.
BINARY_BODY = "X-Nexus-Body-Base64"

_STEP = 1_000_000


class _Message(msgspec.Struct, gc=False):
    body: str
    headers: msgspec.Raw = msgspec.Raw(b"{}")


_decode = msgspec.json.Decoder(_Message).decode
_decode_headers = msgspec.json.Decoder(dict[str, Any] | tuple[()]).decode  # PHP's empty map is []


def encode(message: Outgoing, uniqid: str | None = None) -> bytes:
    headers, body = dict(headers_for(message)), message.body or b""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        text, headers[BINARY_BODY] = base64.b64encode(body).decode(), "1"
    # First, because a sorted set orders members of equal score by their bytes.
    first = {} if uniqid is None else {"uniqid": uniqid}
    try:
        return msgspec.json.encode({**first, "body": text, "headers": headers})
    except (TypeError, UnicodeError) as error:
        raise MessageError(f"the headers cannot be written as JSON: {error}") from None


def decode(id: str, raw: bytes) -> Delivery:
    if raw.startswith(b"s:"):  # phpredis wraps it, as s:<length>:"...";
        raw = raw[raw.find(b'"') + 1 : -2]
    try:
        message = _decode(raw)
        headers, key, binary = _read_headers(bytes(message.headers))
        body = message.body.encode()
        if binary:
            body = base64.b64decode(body, validate=True)
    except (ValueError, RecursionError) as error:
        raise MessageError(
            f'the entry has no field "message" with JSON of a "body" and "headers": {error}'
        ) from None
    return Delivery(id, None if TOMBSTONE in headers else body, headers, key)


@functools.lru_cache(maxsize=8)  # most messages repeat them
def _read_headers(raw: bytes) -> tuple[Mapping[str, Any], bytes | None, bool]:
    headers = _decode_headers(raw) or {}
    binary = bool(headers.pop(BINARY_BODY, None))
    return headers, key_in(headers), binary


def delivery_count(attempts: int, suspect: bool) -> int:
    """Redis keeps one number for each pending entry. Ours go above what PHP's reads add to it."""
    return (2 * attempts + suspect) * _STEP + 1


def read_delivery_count(count: int) -> tuple[int, bool]:
    attempts, suspect = divmod(count // _STEP, 2)
    return attempts, bool(suspect)
