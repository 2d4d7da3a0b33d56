"""Replies to `ask`. They wait in the queue's shared state, under a name that follows from the id.

They do not come through a receiver, whose window or whose shutdown could hold one back.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import trio

from .._util.errors import describe
from ..actors.errors import AskError
from .decoder import UNREADABLE, Decoder, problem_in
from .envelope import Delivery
from .errors import TransportError
from .models import encode_model, is_model
from .retry import UnrecoverableError
from .state import SharedState, entry_name

CORRELATION_HEADER = "X-Nexus-Correlation-Id"
#: An asker looks many times a second, so a reply that is still there after this has come late.
REPLY_SECONDS = 60

# A reply is one of these bytes, and then JSON or the text of an error.
_VALUE, _ERROR = b"=", b"!"


def is_ask(delivery: Delivery) -> bool:
    """A handler may pass its headers on, so the header counts only on the message that it names."""
    id = delivery.message_id
    return id is not None and delivery.headers.get(CORRELATION_HEADER) == id


def reply_name(message_id: str) -> str:
    return entry_name("reply", message_id.encode(errors="surrogatepass"))


def encode_reply(value: object, limit: int) -> bytes:
    """The handler has done its work, so a failure here must not have it run again."""
    try:
        body = _to_json(value)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise UnrecoverableError(f"its reply cannot be encoded: {describe(error)}") from error
    if len(body) > limit:
        raise UnrecoverableError(f"its reply is {len(body)} bytes, over the limit of {limit}")
    return _VALUE + body


def encode_refusal(why: str) -> bytes:
    return _ERROR + why.encode(errors="backslashreplace")


def reply_reader(annotation: Any) -> Callable[[bytes], Any]:
    """Made before the message is sent, so that a type which cannot be read is refused first."""
    decode = Decoder(annotation, dec_hook=_to_model).decode

    def read(reply: bytes) -> Any:
        if reply.startswith(_ERROR):
            raise AskError(reply[1:].decode())
        try:
            return decode(reply[1:])
        except UNREADABLE as error:
            raise AskError(f"the reply is not of the type asked for: {problem_in(error)}") from None

    return read


def pause_after(seconds: float) -> float:
    """Between two looks for a reply, which has been awaited for so long."""
    return min(max(seconds / 4, 0.0005), 0.05)


def pauses_within(timeout: float) -> Iterator[float]:
    """For an asker that looks by itself."""
    waited = 0.0
    while waited < timeout:
        yield (pause := min(pause_after(waited), timeout - waited))
        waited += max(pause, 1e-9)


def _from_model(value: object) -> msgspec.Raw:
    if not is_model(type(value)):
        raise TypeError(f"{type(value).__name__} has no form in JSON")
    return msgspec.Raw(encode_model(value))


def _to_model(cls: Any, value: object) -> Any:
    if not is_model(cls):
        raise NotImplementedError(f"{cls} cannot be read from JSON")
    return cls.model_validate_json(msgspec.json.encode(value))


_to_json = msgspec.json.Encoder(enc_hook=_from_model).encode


class _Waiter:
    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.reply: bytes | None = None


class Replies:
    """No task runs in the background. One of the askers looks for all, while the rest wait."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._waiters: dict[str, _Waiter] = {}
        self._looking = trio.Lock()
        self._pause = trio.CancelScope()
        self._latest_came = 0.0
        self._trouble: str | None = None  # why the last look failed

    async def wait(self, message_id: str, timeout: float) -> bytes | str | None:
        """If no reply has come in time: what kept it from being read, or else `None`."""
        waiter = self._waiters[name := reply_name(message_id)] = _Waiter()
        self._latest_came = trio.current_time()
        self._pause.deadline = min(self._pause.deadline, self._latest_came + pause_after(0))
        try:
            with trio.move_on_after(timeout), waiter.scope:
                async with self._looking:
                    while True:
                        await self._look()
        finally:
            del self._waiters[name]
        return waiter.reply or self._trouble

    async def _look(self) -> None:
        self._pause, began = trio.CancelScope(), time.perf_counter()
        try:
            replies = await self._state.read(names := list(self._waiters))
        except TransportError as error:  # the broker may be back before the timeout
            self._trouble = str(error)
        else:
            self._trouble = None
            for name, reply in zip(names, replies, strict=True):
                if reply is not None and (waiter := self._waiters.get(name)):
                    waiter.reply = reply
                    waiter.scope.cancel()
        # No shorter than the look itself, so that many askers do not keep the broker busy.
        pause = pause_after(trio.current_time() - self._latest_came)
        with self._pause:
            await self._state.wait(max(pause, min(time.perf_counter() - began, 1)))
