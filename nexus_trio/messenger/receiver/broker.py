"""The calls to the broker: settlements by the batch, and what they show of the broker's health."""

import enum
import logging
import math
import operator
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import trio

from ..._util.errors import describe
from ..._util.slices import slices
from ..._util.throttle import ThrottledLog
from ..envelope import Delivery, UnknownMessage
from ..pauses import Paused, Pauses
from ..replies import REPLY_SECONDS, encode_refusal, reply_name
from ..state import state_of
from ..transport import Abilities, Receiver
from ..type_names import type_name
from .batcher import Batcher
from .job import Job
from .rules.stages import RUNNING

T = TypeVar("T")

#: A call that has had no answer for this long counts as failing.
SILENCE_SECONDS = 15


class Request(enum.Enum):
    """What the broker is asked to do with a message, in the words of a log line."""

    ACK = "ack"
    PARK = "park"
    RELEASE = "hand back"
    DEFER = "defer a retry"
    COUNT_CRASH = "count a suspect's crash"
    STORE = "store a wait"


#: Given the messages that the broker has answered for, and those among them that it had taken back.
OnAnswer = Callable[[Request, list[Job], Sequence[Delivery]], None]

_REPLY_BYTES = 4 * 2**20
_IS_ASK = operator.attrgetter("is_ask")
_FETCH, _RENEW = "fetch", "renew leases"
# The others are tried until they go through, but these may never be needed again.
_PASSING = (_RENEW, Request.COUNT_CRASH.value, Request.STORE.value)


class Broker:
    """One batcher for each kind of request, so that a broken failed store stops no acks."""

    def __init__(
        self,
        receiver: Receiver,
        on_answer: OnAnswer,
        on_replied: Callable[[int], None],
        log: ThrottledLog,
    ) -> None:
        self.receiver = receiver
        # `Receiver` is a protocol, so an object that follows it need not inherit its defaults.
        self.abilities: Abilities = getattr(receiver, "abilities", Abilities())
        self.state = state_of(receiver)
        self._on_answer = on_answer
        self._on_replied = on_replied
        self._log = log
        self._replies_fail_since = math.inf
        self._errors: dict[str, str] = {}
        self._under_way: dict[object, tuple[str, float]] = {}
        self.batchers = {
            request: Batcher(
                request.value,
                partial(self._send, request),
                log,
                ordered=request is not Request.PARK,
            )
            for request in Request
        }
        self.acks = self.batchers[Request.ACK]

    def submit(self, request: Request, job: Job) -> None:
        self.batchers[request].put(job)

    async def get(self, limit: int, max_bytes: int, skip: Collection[str]) -> Sequence[Delivery]:
        return await self._call(_FETCH, self.receiver.get, limit, max_bytes, *_if_any(skip))

    async def wait(self, timeout: float, skip: Collection[str]) -> None:
        await self.receiver.wait(timeout, *_if_any(skip))

    async def renew(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        return await self._call(_RENEW, self.receiver.renew, deliveries)

    async def read_pauses(self, pauses: Pauses) -> Paused:
        return await self._call("see what is paused", pauses.read)

    def blocked_by(self) -> str | None:
        return self.receiver.blocked_by() if hasattr(self.receiver, "blocked_by") else None

    def trouble(self) -> str | None:
        """What is wrong now, in words."""
        for what, error in self._errors.items():
            return f"cannot {what}: {error}"
        for what, since in self._under_way.values():
            if (seconds := trio.current_time() - since) >= SILENCE_SECONDS:
                return f"cannot {what}: no answer for {seconds:.0f} s"
        return None

    async def _send(self, request: Request, jobs: list[Job]) -> None:
        receiver, call = self.receiver, partial(self._call, request.value)
        lost: Sequence[Delivery] = ()
        if request in (Request.ACK, Request.PARK) and any(map(_IS_ASK, jobs)):
            await self._reply(request, [job for job in jobs if job.is_ask])
        if request is Request.ACK:
            lost = await call(receiver.ack, [job.delivery for job in jobs])
        elif request is Request.PARK:
            lost = await call(receiver.reject, [job.ensure_history().failure for job in jobs])
        elif request is Request.RELEASE:
            lost = await call(receiver.release, [_to_hand_back(job) for job in jobs])
        elif request is Request.DEFER:
            lost = await call(receiver.defer, [_to_hand_back(job) for job in jobs])
        elif attempts := dict(self._to_record(job) for job in jobs if job.stage <= RUNNING):
            await call(receiver.record_attempts, attempts)
        self._on_answer(request, jobs, lost)

    async def _reply(self, request: Request, jobs: list[Job]) -> None:
        """Replies that cannot be stored hold the settlements up, but not for good."""
        try:
            for part, _ in slices(jobs, lambda job: len(job.reply or b""), _REPLY_BYTES):
                await self._store_replies(request, part)
        except Exception as error:
            self._replies_fail_since = min(self._replies_fail_since, now := trio.current_time())
            if now < self._replies_fail_since + REPLY_SECONDS:
                raise
            self._log.log(logging.ERROR, "Could not store a reply: %s", describe(error))
        else:
            self._replies_fail_since = math.inf

    async def _store_replies(self, request: Request, jobs: Sequence[Job]) -> None:
        assert self.state is not None
        replies = {reply_name(job.envelope.message_id): _reply_to(job, request) for job in jobs}
        await self._call(request.value, self.state.write, replies, REPLY_SECONDS)
        self._on_replied(len(jobs))
        for job in jobs:
            job.is_ask = False  # the settlement may yet fail, and be tried again

    def _to_record(self, job: Job) -> tuple[Delivery, int]:
        """What the message is to come back with if the process dies."""
        delivery, history = job.delivery, job.ensure_history()
        delivery.delay = max(history.due - trio.current_time(), 0)
        if history.stuck:  # that death is no mystery, so it is an attempt and not a crash
            delivery.crashes = 0
            return delivery, delivery.attempts + 1
        delivery.crashes = history.crashes + history.counted_ahead
        in_attempts = history.counted_ahead and not self.abilities.stores_waits
        return delivery, delivery.attempts + in_attempts

    async def _call(self, what: str, call: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Leaves a note of a failure, until the same kind of call next goes through."""
        self._under_way[token := object()] = (what, trio.current_time())
        try:
            result = await call(*args)
        except Exception as error:
            self._errors[what] = describe(error)
            raise
        finally:
            del self._under_way[token]
        if self._errors:
            for settled in (what, *_PASSING):
                self._errors.pop(settled, None)
        return result


def _reply_to(job: Job, request: Request) -> bytes:
    if request is Request.PARK and (failure := job.ensure_history().failure) is not None:
        return encode_refusal(f"the message was parked: {failure.error}")
    return job.reply or encode_refusal("the message was handled, but no reply was given")


def _to_hand_back(job: Job) -> Delivery:
    delivery = job.delivery
    job.update_delivery(trio.current_time())
    if job.is_decoded and not isinstance(job.message, UnknownMessage):
        delivery.type_name = type_name(type(job.message))
    return delivery


def _if_any(skip: Collection[str]) -> tuple[Collection[str], ...]:
    """A broker that cannot skip types need not take the argument."""
    return (skip,) if skip else ()
