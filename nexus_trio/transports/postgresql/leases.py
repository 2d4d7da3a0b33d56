"""Which leases this transport has, so that none is left to run out."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from ..._util.errors import NexusError
from ...messenger.envelope import Delivery
from .installation import Installation
from .link import Link
from .wire import to_array


class Leases:
    """Each fetch has a random number of its own, which is the receipt of its deliveries."""

    def __init__(self, queue: str, installation: Installation) -> None:
        self._queue = queue
        self._installation = installation
        self._unsettled = Counter[int]()
        #: Those of fetches that failed or were cancelled, and may have leased something.
        self._abandoned: set[int] = set()
        self._ending: asyncio.Task[None] | None = None

    @contextmanager
    def guard(self, lease: int, link: Link) -> Iterator[None]:
        """If the block fails or is cancelled, whatever is under the lease goes back."""
        try:
            yield
        except BaseException:
            self.abandon(lease, link)
            raise

    def hold(self, lease: int, count: int) -> None:
        self._unsettled[lease] = count

    def settled(self, deliveries: Iterable[Delivery]) -> None:
        self._unsettled -= Counter(delivery.receipt for delivery in deliveries)

    def abandon(self, lease: int, link: Link) -> None:
        """`link` is the fetch's, so that this comes after it."""

        async def try_now() -> None:
            with suppress(NexusError):  # the next fetch tries again
                await self.end_abandoned(link)

        del self._unsettled[lease]
        self._abandoned.add(lease)
        if self._ending is None or self._ending.done():
            self._ending = asyncio.create_task(try_now())

    async def end_abandoned(self, link: Link) -> None:
        while leases := set(self._abandoned):
            await self._end(leases, link)
            self._abandoned -= leases

    async def end_all(self, link: Link) -> None:
        if self._ending is not None:
            self._ending.cancel()
        if leases := {*self._unsettled, *self._abandoned}:
            await self._end(leases, link)

    async def _end(self, leases: Collection[int], link: Link) -> None:
        schema = self._installation.prefix
        await link.call(
            f"SELECT {schema}.nexus_end_leases(%s, %s)",
            (self._queue, to_array(list(leases))),
            then=f"SELECT {schema}.nexus_flush()",
        )
