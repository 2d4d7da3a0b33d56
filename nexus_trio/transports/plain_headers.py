"""What a broker has no field for travels in plain headers, which Symfony ignores.

Symfony deletes a message with a stamp header that it does not know, so these are no stamps.
"""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from ..messenger.envelope import Outgoing, text_or_bytes

KEY = "X-Nexus-Key"
BINARY_KEY = "X-Nexus-Key-Base64"
#: The message has no body, which is not the same as an empty one.
TOMBSTONE = "X-Nexus-Tombstone"


def headers_for(message: Outgoing) -> Mapping[str, Any]:
    """The message's headers, and those that carry its key and its lack of a body."""
    if message.key is None and message.body is not None:
        return message.headers
    headers = dict(message.headers)
    if isinstance(key := text_or_bytes(message.key), str):
        headers[KEY] = key
    elif key is not None:
        headers[BINARY_KEY] = base64.b64encode(key).decode()
    if message.body is None:
        headers[TOMBSTONE] = "1"
    return headers


def key_in(headers: Mapping[str, Any]) -> bytes | None:
    if KEY in headers:
        return str(headers[KEY]).encode(errors="backslashreplace")
    if BINARY_KEY not in headers:
        return None
    text = str(headers[BINARY_KEY]).encode(errors="backslashreplace")
    try:
        return base64.b64decode(text, validate=True)
    except binascii.Error:
        return text  # it still tells one key from another
