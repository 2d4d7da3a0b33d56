"""What the broker has sent and the receiver has not fetched yet.

AMQP limits the prefetch by count alone. When large messages follow small ones, far too many bytes
are on their way before a cancel can stop them. They cannot be left in the socket, where they would
block every answer, and rejecting them would count against their delivery limit. So whatever does
not fit in memory waits in a temporary file. The consumer is paused by then, and resumes only when
the buffer is empty, so the file takes one prefetch at most.
"""

from collections import deque
from collections.abc import Collection, Iterator

from ..._util.logs import Logger
from ...messenger.envelope import Delivery
from .content_file import ContentFile, Place
from .messages import NO_CONTENT, Content, read

logger = Logger("nexus_trio.transports")

#: Only a message that is alone in the buffer may be larger.
MEMORY_BYTES = 16 * 2**20


class PrefetchBuffer:
    def __init__(self) -> None:
        self._deliveries: deque[Delivery] = deque()
        #: In memory and in the file together.
        self.size = 0
        self._file = ContentFile()
        self._spilled: dict[Delivery, Place] = {}
        self._warned = False

    def __len__(self) -> int:
        return len(self._deliveries)

    def __iter__(self) -> Iterator[Delivery]:
        return iter(self._deliveries)

    def add(self, delivery: Delivery) -> None:
        if self.size + delivery.size > MEMORY_BYTES and self._deliveries:
            self._spill(delivery)
        self._deliveries.append(delivery)
        self.size += delivery.size

    def take(self, limit: int, max_bytes: int) -> list[Delivery]:
        batch: list[Delivery] = []
        size = 0
        while self._deliveries and len(batch) < limit and size < max_bytes:
            batch.append(delivery := self._deliveries.popleft())
            size += delivery.size
            if self._spilled and delivery in self._spilled:
                delivery.receipt.content = self.content_of(delivery)
                whole, _ = read("", delivery.receipt.content)
                delivery.body, delivery.headers, delivery.key = whole.body, whole.headers, whole.key
                self.forget(delivery)
        self.size -= size
        return batch

    def withdraw(self, deliveries: Collection[Delivery]) -> None:
        """Keep these from `take`. Their content stays readable until they are forgotten."""
        leaving = set(deliveries)
        self._replace([delivery for delivery in self._deliveries if delivery not in leaving])

    def discard(self, deliveries: Collection[Delivery]) -> None:
        self.withdraw(deliveries)
        for delivery in deliveries:
            self.forget(delivery)

    def put_back(self, deliveries: Collection[Delivery]) -> None:
        self._replace(sorted([*deliveries, *self._deliveries], key=lambda d: d.receipt.arrived))

    def has_spilled(self, delivery: Delivery) -> bool:
        return delivery in self._spilled

    def content_of(self, delivery: Delivery) -> Content:
        """Of any delivery that is ours, whether it is still in here or not."""
        if delivery in self._spilled:
            return self._file.read(self._spilled[delivery])
        return delivery.receipt.content  # type: ignore[no-any-return]

    def forget(self, delivery: Delivery) -> None:
        if self._spilled.pop(delivery, None) and not self._spilled:
            self._file.clear()

    def clear(self) -> None:
        self._replace([])
        self._spilled.clear()
        self._file.clear()

    def _replace(self, deliveries: list[Delivery]) -> None:
        self._deliveries = deque(deliveries)
        self.size = sum(delivery.size for delivery in deliveries)

    def _spill(self, delivery: Delivery) -> None:
        try:
            self._spilled[delivery] = self._file.write(delivery.receipt.content)
        except OSError as error:
            if not self._warned:
                logger.warning("Prefetched messages stay in memory, not in a file: %s", error)
            self._warned = True
            return
        delivery.receipt.content, delivery.body, delivery.headers = NO_CONTENT, None, {}
        delivery.key = delivery.key and b""  # it still shows whether there is one
