"""Bodies that are not plain JSON: unpacking gzip, and naming the formats that we do not read."""

import gzip
import io
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from .errors import MessageError, TooLargeError
from .symfony import refuse_php_format

GZIP = b"\x1f\x8b"
_OWN_SERIALIZER = "give the endpoint a serializer that reads it"
_BEGINNINGS = {
    b"Obj\x01": "an Avro container",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"\x78\x9c": "compressed with zlib",
    b"\xac\xed\x00\x05": "a serialized Java object",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"<": "XML",
}
#: JSON that has the message inside, by the fields that give it away.
_ENVELOPES = {
    "a Debezium change event": {"op", "source", "after"},
    "a Kafka Connect envelope, such as Debezium writes": {"schema", "payload"},
    "a structured CloudEvent": {"specversion", "type", "source"},
    "a MassTransit envelope": {"messageType", "message"},
    "an Amazon SNS notification": {"TopicArn", "Message"},
}


class PackedError(MessageError):
    """The body is in gzip. Whoever knows the limit on its size can `unpack` it."""


def unpack(body: bytes, limit: int) -> bytes:
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise MessageError(f"the body begins as gzip, but cannot be unpacked: {error}") from None
    if len(unpacked) > limit:
        raise TooLargeError(f"unpacked, the message is over the max_message_size of {limit}")
    return unpacked


def refuse_known_format(body: bytes, headers: Mapping[str, Any]) -> None:
    """For a body that could not be read: say what it is, if that can be told."""
    refuse_php_format(body)
    if name := _binary_format(body) or _envelope(body) or _declared_format(headers):
        raise MessageError(f"the body is {name}; {_OWN_SERIALIZER}") from None


def _binary_format(body: bytes) -> str | None:
    if len(body) > 5 and body.startswith(b"\0\0"):
        return f"in Schema Registry framing, with the schema id {int.from_bytes(body[1:5])}"
    return next((name for start, name in _BEGINNINGS.items() if body.startswith(start)), None)


def _envelope(body: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw]).keys()
        return next((name for name, signs in _ENVELOPES.items() if signs <= fields), None)
    return None


def _declared_format(headers: Mapping[str, Any]) -> str | None:
    if "task" in headers and "lang" in headers:
        return "a Celery task"
    for name, value in headers.items():
        if name.lower().replace("-", "") == "contenttype" and str(value).startswith("application/"):
            return None if "json" in str(value) else f"declared as {value!r:.100}"
    return None
