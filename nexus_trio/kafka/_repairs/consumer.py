"""aiokafka's consumer, with its parts repaired."""

from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer import fetcher, group_coordinator

from .coordinator import COMMIT_RETENTION_MS, Coordinator
from .fetcher import Fetcher
from .network import Network

_REPAIRED: dict[type, Any] = {
    fetcher.Fetcher: Fetcher,
    group_coordinator.GroupCoordinator: Coordinator,
}


class Consumer(AIOKafkaConsumer):  # type: ignore[misc]
    def __init__(self, *topics: str, **options: Any) -> None:
        super().__init__(*topics, **options)
        Network.take_over(self._client)
        state = self._subscription
        self._client.wants_every_topic = lambda: state.subscribed_pattern is not None

    def __setattr__(self, name: str, part: object) -> None:
        # `start` makes these parts and uses them at once, so there is no later moment.
        if repaired := _REPAIRED.get(type(part)):
            repaired.take_over(part)
        super().__setattr__(name, part)

    async def seek_to_committed(self, *partitions: TopicPartition) -> Any:
        """aiokafka takes a commit of offset 0 for none, and stays where it is."""
        committed = await super().seek_to_committed(*partitions)
        for name, offset in committed.items():
            if offset == 0:
                self.seek(name, 0)
        return committed

    def give_raw_records(self, topic: str) -> None:
        """Once started. They are not deserialized, are read-only, and name no partition."""
        self._fetcher.raw_topic = topic

    def keep_commits(self) -> None:
        """Once started. Its commits then outlast the broker's `offsets.retention.minutes`."""
        self._coordinator.retention_ms = COMMIT_RETENTION_MS

    async def confirm_membership(self, lease: float, timeout: float) -> bool:
        """See `Coordinator.confirm`."""
        return bool(await self._coordinator.confirm(lease, timeout))

    def free_prefetch(self, name: TopicPartition) -> None:
        """Call this when a pause or an unsubscribe makes it drop an answer that is half read.

        Large records make too few objects for the garbage collector to run, so hundreds of MiB
        would pile up.
        """
        self._fetcher.free_prefetch(name)
