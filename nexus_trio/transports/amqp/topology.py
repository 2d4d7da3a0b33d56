"""Symfony's exchanges, queues and bindings, with the same arguments, and our failed queues."""

import datetime
import hashlib
from collections.abc import Mapping
from typing import Any

import aiormq
from pamqp.commands import Queue

from .line import Line
from .options import AUTO_DELETE, DURABLE, INTERNAL, PASSIVE
from .settings import Settings

_DELAY_PATTERN = "delay_%exchange_name%_%routing_key%_%delay%"
_DAY_MS = 86_400_000
_MAX_EXCHANGE_NAME = 127


def failed_queue(queue: str) -> str:
    return f"{queue}.failed"


def own_prefix(queue: str) -> str:
    """How the names of its holding and retry queues begin, so one permission covers them."""
    return f"{queue}.held."


def exchange_name(name: str) -> str:
    """For an exchange that is named after a queue, whose name may be twice as long."""
    if len(name) <= _MAX_EXCHANGE_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name[: _MAX_EXCHANGE_NAME - len(digest) - 1]}.{digest}"


async def set_up(line: Line, settings: Settings) -> None:
    exchange, name = settings.exchange, settings.exchange["name"]
    async with line.side_channel() as channel:
        if name:  # the default exchange can be neither declared nor bound
            flags = exchange.get("flags", DURABLE)
            await channel.exchange_declare(
                name, exchange_type=exchange.get("type", "fanout"), durable=flags & DURABLE,
                passive=flags & PASSIVE, auto_delete=flags & AUTO_DELETE,
                internal=flags & INTERNAL, arguments=exchange.get("arguments"),
            )  # fmt: skip
        for source, options in exchange.get("bindings", {}).items():
            await _bind(channel.exchange_bind, name, source, options)
        for queue, options in settings.queues.items():
            flags = options.get("flags", DURABLE)
            await channel.queue_declare(
                queue, durable=flags & DURABLE, passive=flags & PASSIVE,
                arguments=options.get("arguments"),
            )  # fmt: skip
            if name:
                await _bind(channel.queue_bind, queue, name, options)


async def _bind(bind: Any, target: str, source: str, options: Mapping[str, Any]) -> None:
    for key in options.get("binding_keys", [""]):
        await bind(target, source, key, arguments=options.get("binding_arguments"))


async def set_up_failed(line: Line, queue: str) -> int:
    """One that exists is left as it is. Returns how many messages are ready in it."""
    if (found := await count(line, failed_queue(queue))) is None:
        async with line.side_channel() as channel:
            arguments = {"x-queue-type": "classic"}  # where reading uses no delivery limit
            await channel.queue_declare(failed_queue(queue), durable=True, arguments=arguments)
    return found or 0


async def count_failed(line: Line, queue: str) -> int:
    """Declaring one that is not found is an error if it is on a node that is down."""
    try:
        return await set_up_failed(line, queue)
    except aiormq.ChannelAccessRefused:
        return 0


async def set_up_delay(line: Line, settings: Settings, key: str, ms: int) -> tuple[str, str]:
    """Returns the exchange and the queue. Declaring it each time puts off the queue's expiry."""
    options, target = settings.delay, settings.exchange["name"]
    exchange = options.get("exchange_name", "delays")
    queue = options.get("queue_name_pattern", _DELAY_PATTERN) + "_delay"
    for blank, value in ("%delay%", ms), ("%exchange_name%", target), ("%routing_key%", key):
        queue = queue.replace(blank, str(value))
    if daily := options.get("daily_delay_queues"):
        queue += f"_{datetime.datetime.now(datetime.UTC):%Y-%m-%d}"
    arguments = {
        "x-message-ttl": ms,
        "x-expires": ms + 10_000 + (_DAY_MS if daily else 0),
        "x-dead-letter-exchange": target,
        "x-dead-letter-routing-key": key,
        **options.get("arguments", {}),
    }
    async with line.side_channel() as channel:
        if exchange and settings.auto_setup:
            await channel.exchange_declare(exchange, exchange_type="direct", durable=True)
        await channel.queue_declare(queue, durable=True, arguments=arguments)
        if exchange:
            await channel.queue_bind(queue, exchange, queue)
    return exchange, queue


async def look(line: Line, queue: str) -> Queue.DeclareOk | None:
    """The queue's counts, or `None` if it is missing or its node is down."""
    async with line.side_channel() as channel:
        try:
            found: Queue.DeclareOk = await channel.queue_declare(queue, passive=True)
        except aiormq.ChannelNotFoundEntity:  # reply code 404
            return None
    return found


async def count(line: Line, queue: str) -> int | None:
    """How many messages are ready."""
    found = await look(line, queue)
    return None if found is None else found.message_count
