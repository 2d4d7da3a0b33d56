# aiokafka has no `py.typed`, so type checkers learn its classes from here.
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any

class ConsumerRebalanceListener(ABC):
    # Each gets a set of `TopicPartition`, and may be `def` or `async def`.
    @abstractmethod
    def on_partitions_revoked(self, revoked: Any) -> Awaitable[None] | None: ...
    @abstractmethod
    def on_partitions_assigned(self, assigned: Any) -> Awaitable[None] | None: ...

class AbstractTokenProvider(ABC):
    @abstractmethod
    async def token(self) -> str: ...
    def extensions(self) -> dict[str, str]: ...
