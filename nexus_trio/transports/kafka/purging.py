"""Purging by a commit that calls the messages finished. The topic keeps them for other groups.

Kafka takes a commit from outside a group only while the group has no member, so the broker itself
keeps a purge from crossing a worker.
"""

from collections.abc import Mapping
from contextlib import aclosing

from aiokafka import TopicPartition, errors

from ..._util.errors import ConfigurationError
from ...messenger.queued import OnRemoved
from .backlog import Backlog, Lag, type_of
from .budget import MAX_METADATA, fit
from .clients import Clients
from .errors import NotAllowedError, talking_to
from .failed import FailedTopic
from .ledger import Ledger
from .records import is_stray

#: More unfinished messages than any commit has room for.
_TOO_MANY = 6000
_HAS_MEMBERS = (
    errors.UnknownMemberIdError, errors.IllegalGenerationError, errors.RebalanceInProgressError
)  # fmt: skip


async def purge(
    clients: Clients, failed: FailedTopic, type: str | None, on_removed: OnRemoved
) -> None:
    settings, backlog = clients.settings, Backlog(clients, failed, needs_ids=True)
    group = settings.require_group()
    lags = await backlog.lags()
    total, commits = 0, {}
    for lag in lags:
        if type is None and lag.name.topic == settings.topic:
            count, ledger = lag.count, Ledger(lag.offsets.stop, lag.ledger.origin)
        else:
            count, ledger = await _without(clients, backlog, lag, type)
        if count:
            total += count
            commits[lag.name] = ledger.offset, _metadata(lag, ledger)
    if not commits:
        return
    # Reading takes time, in which a worker may have come and gone. Its commit must not be undone.
    before, now = _places(lags), _places(await backlog.lags())
    if any(before[name] != now.get(name) for name in commits):
        raise _in_use(group)
    await _commit(clients, group, commits)
    on_removed(total)
    if requeued := commits.get(TopicPartition(settings.failed_topic, 0)):
        await failed.copy_commit(requeued)


async def _without(
    clients: Clients, backlog: Backlog, lag: Lag, type: str | None
) -> tuple[int, Ledger]:
    """How many messages are of `type`, and the ledger in which they are finished."""
    settings, old = clients.settings, lag.ledger
    count, frontier = 0, old.frontier
    kept: list[int] = []
    async with aclosing(backlog.unfinished(lag)) as records:
        async for record in records:
            if record.topic != settings.topic and is_stray(
                record, settings.topic, settings.require_group()
            ):
                break  # no commit may pass it before a worker has parked it again
            if not backlog.is_message(record):
                continue
            if type is None or type_of(record) == type:
                if len(kept) >= _TOO_MANY:
                    raise _too_scattered(lag)
                count, frontier = count + 1, max(frontier, record.offset + 1)
            elif record.offset < frontier or len(kept) < _TOO_MANY:
                kept.append(record.offset)
    new = Ledger(frontier, old.origin)
    new.tail_end, new.tail = old.tail_end, old.tail
    for offset in kept:
        if offset < frontier:
            new.pending[offset] = None
            new.record(offset, old.history(offset))
    return count, new


def _metadata(lag: Lag, ledger: Ledger) -> str:
    """A worker's commits must hold it too, whatever becomes of the messages that stay."""
    fitted = fit(ledger, None)
    if fitted.room < 0 or not fitted.exact:
        raise _too_scattered(lag)
    return fitted.metadata


def _places(lags: list[Lag]) -> dict[TopicPartition, tuple[int, list[int]]]:
    return {lag.name: (lag.ledger.frontier, list(lag.ledger.pending)) for lag in lags}


async def _commit(
    clients: Clients, group: str, commits: Mapping[TopicPartition, tuple[int, str]]
) -> None:
    settings = clients.settings
    async with talking_to(settings, needs=f"Read on the group {group}"):
        try:
            await clients.admin.commit_for(group, commits)
        except _HAS_MEMBERS:
            raise _in_use(group) from None
        except errors.TopicAuthorizationFailedError as error:
            raise NotAllowedError(settings, f"Read on the topic {error.args[0]}") from None


def _in_use(group: str) -> ConfigurationError:
    return ConfigurationError(
        f"a purge moves the commits of the group {group}, which Kafka allows only while the group "
        "has no member; stop its workers, purge, and start them again. A worker that was killed "
        "is a member until its session_timeout_ms is over"
    )


def _too_scattered(lag: Lag) -> ConfigurationError:
    return ConfigurationError(
        f"Kafka cannot delete single messages, and in partition {lag.name.partition} of "
        f"{lag.name.topic} too many of other types lie among these to list in the {MAX_METADATA:,} "
        "bytes of a commit, so nothing was purged; purge all types, or deploy a handler that "
        "does nothing for this type"
    )
