"""aiokafka's admin client, repaired, and with the questions that it cannot ask."""

import asyncio
import contextvars
import time
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from .coordinator import COMMIT_RETENTION_MS, check_offsets_answer
from .network import Network, NoBrokerAnswers
from .topics import Topic, TopicRequest

_EARLIEST, _LATEST = -2, -1
_LEADER_SECONDS = 8
_topics_in_question = contextvars.ContextVar[list[str] | None]("topics", default=None)


class Admin(AIOKafkaAdminClient):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        Network.take_over(self._client)

    async def list_consumer_group_offsets(
        self, group_id: str, group_coordinator_id: int | None = None, partitions: Any = None
    ) -> Any:
        """Asks again while the group's coordinator loads or moves."""
        deadline = time.monotonic() + self._request_timeout_ms / 1000
        while True:
            try:
                return await super().list_consumer_group_offsets(
                    group_id, group_coordinator_id, partitions
                )
            except errors.KafkaError as error:
                is_passing = error.retriable and not isinstance(error, NoBrokerAnswers)
                if not is_passing or time.monotonic() > deadline:
                    raise
            group_coordinator_id = None
            await asyncio.sleep(self._client._retry_backoff)

    async def _send_request(self, request: Any, node_id: int | None = None) -> Any:
        answer = await super()._send_request(request, node_id)
        if isinstance(request, OffsetFetchRequest):
            check_offsets_answer(answer, request._consumer_group)
            for topic, partitions in answer.topics:
                for *_, code in partitions:
                    if code:  # aiokafka would raise `NoError`
                        raise errors.for_code(code)(topic)
        return answer

    async def delete_records(self, records: Mapping[Any, Any], timeout_ms: Any = None) -> Any:
        """aiokafka would ask for the whole cluster's metadata."""
        token = _topics_in_question.set(list({name.topic for name in records}))
        try:
            return await super().delete_records(records, timeout_ms)
        finally:
            _topics_in_question.reset(token)

    async def _get_cluster_metadata(self, topics: list[str] | None = None) -> Any:
        if (wanted := _topics_in_question.get()) is None:
            return await super()._get_cluster_metadata(topics)
        return await self._send_request(MetadataRequest(wanted, allow_auto_topic_creation=False))

    # What aiokafka has no call for

    async def describe_topic(self, name: str, create: bool = False) -> Topic:
        """`create` lets the broker make a missing topic, if it does so by itself."""
        return Topic.from_answer(await self._send_request(TopicRequest([name], create)))

    async def may_join(self, group: str) -> bool:
        """Any broker checks the ACL before it finds that the heartbeat is from no member."""
        answer = await self._send_request(HeartbeatRequest(group, -1, ""))
        return bool(answer.error_code != errors.GroupAuthorizationFailedError.errno)

    async def commit_for(
        self, group: str, commits: Mapping[TopicPartition, tuple[int, str]]
    ) -> None:
        """Offsets and metadata, from outside the group. It tries for as long as that may help."""
        topics: dict[str, list[tuple[int, int, str]]] = {}
        for name, commit in commits.items():
            topics.setdefault(name.topic, []).append((name.partition, *commit))
        request = OffsetCommitRequest(group, -1, "", COMMIT_RETENTION_MS, list(topics.items()))
        while True:
            try:
                answer = await self._send_request(request, await self.find_coordinator(group))
                for topic, partitions in answer.topics:
                    for _, code in partitions:
                        if code:
                            raise errors.for_code(code)(topic)
                return
            except errors.KafkaError as error:
                if not error.retriable or isinstance(error, NoBrokerAnswers):
                    raise
            await asyncio.sleep(self._client._retry_backoff)

    async def offset_ranges(
        self, topic: Topic, names: Collection[TopicPartition], committed_only: bool
    ) -> dict[TopicPartition, range]:
        """Leaves out the partitions that no leader answers for. A consumer's call waits for all."""

        async def ask(node: int, moment: int) -> dict[int, int]:
            wanted = [(name.partition, moment) for name in names if topic.leaders.get(name) == node]
            request = OffsetRequest(-1, int(committed_only), [(topic.name, wanted)])
            [(_, partitions)] = (await self._send_request(request, node)).topics
            for _, code, *_ in partitions:
                if code and not errors.for_code(code).retriable:
                    raise errors.for_code(code)(topic.name)
            return {number: offset for number, code, _, offset in partitions if not code}

        async def ask_leader(node: int) -> None:
            try:
                async with asyncio.timeout(_LEADER_SECONDS):
                    begins, ends = await ask(node, _EARLIEST), await ask(node, _LATEST)
            except TimeoutError:
                return
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
                return
            for number in begins.keys() & ends.keys():
                ranges[TopicPartition(topic.name, number)] = range(begins[number], ends[number])

        ranges: dict[TopicPartition, range] = {}
        await asyncio.gather(*map(ask_leader, {topic.leaders.get(n, -1) for n in names} - {-1}))
        return ranges
