"""Takes messages and confirms out of the incoming stream, and leaves aiormq the rest.

aiormq drops the connection over a header that it cannot decode, so one such message would stop its
queue for good. And it matches a returned message by its `message_id`, so it reports success for an
unroutable copy that has none, or shares one. It also keeps the broker's reasons to itself.
"""

import asyncio
import io
import struct
from collections.abc import Callable

import pamqp.frame
from pamqp import constants
from pamqp.commands import Basic, Channel, Connection
from pamqp.heartbeat import Heartbeat

from .messages import NO_CONTENT, Content

#: The channel that carries messages. Any other is aiormq's alone.
MAIN = 1
#: A content header's class, weight and body size, which come before the properties.
PREAMBLE = 12

_HEAD = struct.Struct(">BHI")  # a frame's kind, channel and size
_WITH_CONTENT = {Basic.Deliver.index, Basic.GetOk.index, Basic.Return.index}
_WITHOUT_CONTENT = {Basic.Ack.index, Basic.Nack.index, Basic.GetEmpty.index, Basic.Cancel.index}
_ALARMS = {(0, Connection.Blocked.index), (0, Connection.Unblocked.index)}
_CLOSES = {(0, Connection.Close.index), (MAIN, Channel.Close.index)}
_HEARTBEAT = Heartbeat().marshal()
_GOODBYE = pamqp.frame.marshal(Connection.CloseOk(), 0)

#: Is given a method's index, its encoded arguments and its content.
Listener = Callable[[int, bytes, Content], None]


def short_text(encoded: bytes) -> str:
    return encoded[1 : 1 + encoded[0]].decode(errors="backslashreplace")


class FrameSplitter(asyncio.StreamReader):
    def __init__(
        self,
        listener: Listener,
        on_end: Callable[[str], None],
        on_alarm: Callable[[str | None], None],
    ) -> None:
        super().__init__()
        self._listener = listener
        self._on_end = on_end
        self._on_alarm = on_alarm
        self._unread = b""
        self._method = 0
        self._arguments = self._properties = b""
        self._body: io.BytesIO | None = None  # of a message that takes several frames
        self._missing = 0
        self.logged_in = False
        #: How many frames of messages, and confirms, have come.
        self.progress = 0
        #: Set whenever anything comes.
        self.heard = False

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        unread, at, passed = self._unread + data, 0, []
        available, self.heard = len(unread), True
        while at + _HEAD.size <= available:
            kind, channel, size = _HEAD.unpack_from(unread, at)
            if (end := at + size + 8) > available:
                break
            if not self._take(kind, channel, unread[at + 7 : end - 1]):
                passed.append(unread[at:end])
            at = end
        self._unread = unread[at:]
        # aiormq must hear that the broker is alive, even when it sends nothing but messages.
        super().feed_data(b"".join(passed) or (_HEARTBEAT if self.logged_in else b""))

    def feed_eof(self) -> None:
        self._end("the connection was lost")

    def set_exception(self, exc: BaseException) -> None:
        self._end(f"the connection was lost: {exc}")

    def _end(self, reason: str) -> None:
        if self.logged_in:  # our callers report the loss, so aiormq need not log a traceback
            self.logged_in = False
            super().feed_data(_GOODBYE)
        super().feed_eof()
        self._on_end(reason)

    def _take(self, kind: int, channel: int, payload: bytes) -> bool:
        if kind == constants.FRAME_METHOD:
            method = int.from_bytes(payload[:4])
            if (channel, method) in _CLOSES:
                self._on_end(short_text(payload[6:]))
                return True
            if channel == MAIN and method in _WITH_CONTENT:
                self._method, self._arguments = method, payload[4:]
                return True
            if channel == MAIN and method in _WITHOUT_CONTENT:
                self.progress += 1
                self._listener(method, payload[4:], NO_CONTENT)
                return True
            if method == Basic.Deliver.index:  # to a probe, whose end sends the message back
                return True
            if (channel, method) in _ALARMS:
                blocked = method == Connection.Blocked.index
                self._on_alarm(short_text(payload[4:]) if blocked else None)
                return True
            return False
        if channel == 0:
            return False
        self.progress += 1
        if channel != MAIN:
            return True
        if kind == constants.FRAME_HEADER:
            self._missing, self._properties = (
                int.from_bytes(payload[4:PREAMBLE]),
                payload[PREAMBLE:],
            )
            body = None if self._missing else b""
        else:
            body = self._assemble(payload)
        if body is not None:
            self._listener(self._method, self._arguments, Content(self._properties, body))
        return True

    def _assemble(self, part: bytes) -> bytes | None:
        """Returns the body once it is whole. Joining the parts would need twice its size."""
        if self._body is None:
            if len(part) == self._missing:
                return part
            self._body = io.BytesIO(bytes(self._missing))
        self._missing -= self._body.write(part)
        if self._missing:
            return None
        body, self._body = self._body.getvalue(), None
        return body
