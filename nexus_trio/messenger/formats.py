"""Bodies that are not plain JSON: unpacking gzip, and naming the formats that we do not read."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import Any

import msgspec

from .errors import MessageError, TooLargeError
from .symfony import refuse_php_format

GZIP_MAGIC = b"\x1f\x8b"
_MOST_EXPANSION = 1032  # what deflate can reach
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
_ENVELOPE_SIGN = re.compile(rb'"(?:op|schema|specversion|messageType|TopicArn)"')


class PackedError(MessageError):
    """The body is in gzip, and only `read_body` knows how large it may become."""


def read_body(
    decode: Callable[[bytes, Mapping[str, Any]], Any],
    body: bytes,
    headers: Mapping[str, Any],
    limit: int,
    on_unpacked: Callable[[int], object] = bool,
) -> Any:
    """Decode `body`, and unpack it first if the serializer asks for that."""
    with suppress(PackedError):
        return decode(body, headers)
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        on_unpacked(min(len(body) * _MOST_EXPANSION, limit))
        raise MessageError(f"the body begins as gzip, but cannot be unpacked: {error}") from None
    on_unpacked(len(body))
    if len(body) > limit:
        raise TooLargeError(f"unpacked, the message is over the max_message_size of {limit}")
    return decode(body, headers)


def refuse_envelope(body: bytes, declared: Set[str]) -> None:
    """A class whose fields all have defaults would read one as an empty message."""
    if _ENVELOPE_SIGN.search(body) and (found := _envelope(body)):
        name, fields = found
        if not declared & (fields - {"id"} if "specversion" in fields else fields):
            raise MessageError(f"the body is {name}; {_OWN_SERIALIZER}")


def refuse_known_format(body: bytes, headers: Mapping[str, Any]) -> None:
    """For a body that could not be read: say what it is, if that can be told."""
    refuse_php_format(body)
    wrapper, _ = _envelope(body) or (None, None)
    if name := _binary_format(body) or wrapper or _declared_format(headers):
        raise MessageError(f"the body is {name}; {_OWN_SERIALIZER}") from None


def _binary_format(body: bytes) -> str | None:
    if len(body) > 5 and body.startswith(b"\0\0"):
        return f"in Schema Registry framing, with the schema id {int.from_bytes(body[1:5])}"
    return next((name for start, name in _BEGINNINGS.items() if body.startswith(start)), None)


def _envelope(body: bytes) -> tuple[str, Set[str]] | None:
    """Its name and its fields."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw]).keys()
        return next(((name, fields) for name, signs in _ENVELOPES.items() if signs <= fields), None)
    return None


def _declared_format(headers: Mapping[str, Any]) -> str | None:
    if "task" in headers and "lang" in headers:
        return "a Celery task"
    for name, value in headers.items():
        if name.lower().replace("-", "") == "contenttype" and str(value).startswith("application/"):
            return None if "json" in str(value) else f"declared as {value!r:.100}"
    return None
