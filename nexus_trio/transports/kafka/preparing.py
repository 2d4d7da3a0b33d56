"""What a worker checks before it takes a message: permissions, topic ids, and the failed topic."""

import asyncio
from collections.abc import Mapping

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from ..._util.errors import ConfigurationError
from ..._util.logs import Logger
from ...kafka._repairs import NoBrokerAnswers, Operation, Topic
from ...messenger.errors import TransportError
from .clients import Clients
from .errors import CALL_SECONDS, NotAllowedError, talking_to

logger = Logger("nexus_trio.kafka")

_NOTE_BYTES = 64 * 2**10  # ample for a capped error and traceback
_KEEP = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
_SIZE, _IN_SYNC = "max.message.bytes", "min.insync.replicas"
_ON_THE_FAILED_TOPIC = Operation.Read, Operation.Write, Operation.DescribeConfigs
#: How a managed service refuses a setting.
_OVER_A_LIMIT = errors.PolicyViolationError.errno, errors.InvalidConfigurationError.errno


async def prepare(clients: Clients) -> Topic:
    """Returns the failed topic. It is made if it is missing, and refused if it would lose."""
    try:
        return await _prepare(clients)
    except NotAllowedError as error:
        raise ConfigurationError(str(error)) from None


async def _prepare(clients: Clients) -> Topic:
    settings, name = clients.settings, clients.settings.failed_topic
    group = settings.require_group()
    source = await clients.with_id(await clients.topic(settings.topic, needs="Read"))
    missing = _missing(source, Operation.Read)
    async with talking_to(settings):
        if not await clients.admin.may_join(group):
            missing.append(f"Read on the group {group}")
    failed = await clients.find_topic(name, needs="Read, Write and DescribeConfigs")
    if failed is None and not missing:
        await _create(clients, source)
        failed = await clients.topic(name)
    if failed is None or (missing := missing + _missing(failed, *_ON_THE_FAILED_TOPIC)):
        raise NotAllowedError(settings, *missing)
    failed = await clients.with_id(failed)

    found = await _configuration(clients, name)
    if "compact" in found.get("cleanup.policy", ""):
        raise ConfigurationError(
            f"the failed topic {name} is compacted, which would drop parked messages "
            "that share a key; set its cleanup.policy to delete"
        )
    try:
        wanted = await _configuration(clients, source.name)
    except NotAllowedError:
        wanted = {}  # it may be another team's topic, which we may only read
    _warn_of_limits(source, wanted, failed, found)
    return failed


def _missing(topic: Topic, *operations: Operation) -> list[str]:
    return [f"{each.name} on the topic {topic.name}" for each in operations if topic.forbids(each)]


async def _create(clients: Clients, source: Topic) -> None:
    """As safe as the topic that the messages come from, and with room for the largest of them."""
    settings, name = clients.settings, clients.settings.failed_topic
    like = await _configuration(clients, source.name)
    config = dict(_KEEP)
    if _IN_SYNC in like:
        config[_IN_SYNC] = like[_IN_SYNC]
    largest = int(like.get(_SIZE, 2**20))
    # The source may be at a managed service's limit already.
    for size in (_with_note(largest), largest):
        new = NewTopic(name, 1, source.replicas, None, {**config, _SIZE: str(size)})
        code, message = await _try_to_create(clients, new)
        if code not in _OVER_A_LIMIT:
            break
    if code == errors.TopicAuthorizationFailedError.errno:
        raise NotAllowedError(settings, f"Create on the topic {name}")
    if code not in (0, errors.TopicAlreadyExistsError.errno):
        raise TransportError(
            f"cannot create the failed topic {name}: {message}. "
            "Create it yourself, or name another with ?failed_topic="
        )


async def _try_to_create(clients: Clients, new: NewTopic) -> tuple[int, str]:
    # It goes to one broker. If that is silent, the cluster needs a while to give it up.
    async with talking_to(clients.settings, 3 * CALL_SECONDS):
        while True:
            try:
                [(_, code, message)] = (await clients.admin.create_topics([new])).topic_errors
                if not errors.for_code(code).retriable:
                    return code, message
            except errors.KafkaError as error:
                if not error.retriable or isinstance(error, NoBrokerAnswers):
                    raise
            await asyncio.sleep(0.5)


async def _configuration(clients: Clients, name: str) -> dict[str, str]:
    resource = ConfigResource(ConfigResourceType.TOPIC, name)
    async with talking_to(clients.settings, needs=f"DescribeConfigs on the topic {name}"):
        while True:
            [answer] = await clients.admin.describe_configs([resource])
            [(code, _, _, _, entries)] = answer.resources
            if not code:
                return {setting: value for setting, value, *_ in entries if value is not None}
            if not errors.for_code(code).retriable:
                raise errors.for_code(code)(name)
            await asyncio.sleep(0.1)  # a new topic, which this broker has not heard of yet


def _with_note(size: int) -> int:
    return min(size + _NOTE_BYTES, 2**31 - 1)


def _warn_of_limits(
    source: Topic, wanted: Mapping[str, str], failed: Topic, found: Mapping[str, str]
) -> None:
    if {found.get("retention.ms", "-1"), found.get("retention.bytes", "-1")} != {"-1"}:
        logger.warning("%s has a retention limit, so parked messages will expire", failed.name)
    size, in_sync = _with_note(int(wanted.get(_SIZE, 0))), int(wanted.get(_IN_SYNC, 1))
    if int(found.get(_SIZE, size)) < size:
        logger.warning(
            "The largest messages of %s may not fit when parked, and would stay unsettled: "
            "raise max.message.bytes of %s to %d or more", source.name, failed.name, size,
        )  # fmt: skip
    if failed.replicas < source.replicas or int(found.get(_IN_SYNC, in_sync)) < in_sync:
        logger.warning(
            "A message is less safe in %s than in %s: give the failed topic %d replicas, and a "
            "min.insync.replicas of %d or more", failed.name, source.name, source.replicas, in_sync,
        )  # fmt: skip
