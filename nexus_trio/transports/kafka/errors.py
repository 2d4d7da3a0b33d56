"""Bounding a call to aiokafka, and turning its errors into ours."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka import errors

from ..._util.errors import ConfigurationError, NexusError
from ...messenger.errors import TransportError
from .settings import Settings

#: aiokafka retries most calls for ever, so each of ours has this long.
CALL_SECONDS = 10


class NotAllowedError(TransportError):
    """The user lacks an ACL. Each of `needs` reads like "Read on the topic orders"."""

    def __init__(self, settings: Settings, *needs: str) -> None:
        super().__init__(
            f"Kafka at {settings.brokers} does not allow this user {', or '.join(needs)}; "
            "add an ACL that does"
        )


class NoTopicIdError(ConfigurationError):
    """Without an id, a commit for a deleted topic would pass for one of its successor."""

    def __init__(self, settings: Settings, topic: str) -> None:
        super().__init__(
            f"Kafka at {settings.brokers} tells no id for the topic {topic}, so messages could be "
            "skipped if that topic were deleted and created again. Upgrade to Kafka 2.8 or later "
            "(on ZooKeeper, also set inter.broker.protocol.version to 2.8 or later), or add "
            "require_topic_id=false to the DSN and never delete the topic while a worker runs"
        )


@asynccontextmanager
async def talking_to(
    settings: Settings, seconds: float | None = CALL_SECONDS, *, needs: str | None = None
) -> AsyncIterator[None]:
    """`needs` is the permission to name if the broker says that one is missing."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except NexusError:
        raise
    except TimeoutError:
        raise TransportError(f"Kafka at {settings.brokers}: no answer in {seconds:g} s") from None
    except (errors.KafkaError, OSError) as error:
        if needs is not None and isinstance(error, _FORBIDDEN):
            raise NotAllowedError(settings, needs) from error
        raise TransportError(f"Kafka at {settings.brokers}: {error}") from error


_FORBIDDEN = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,  # for a producer that may write to no topic
)
