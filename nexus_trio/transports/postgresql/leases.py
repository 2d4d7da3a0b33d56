"""Which leases this transport has, so that none is left to run out."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import attrs

from ..._util.errors import NexusError
from ...messenger.envelope import Delivery
from .installation import Installation
from .link import Link
from .wire import to_array


@attrs.define
class _Lease:
    unsettled: int
    ends: float


class Leases:
    """Each fetch has a random number of its own, which is the receipt of its deliveries.

    For each lease it keeps the earliest time at which it can end, on the server's clock.
    `nexus_end_leases` starts its search there.
    """

    def __init__(self, queue: str, installation: Installation) -> None:
        self._queue = queue
        self._installation = installation
        self._held: dict[int, _Lease] = {}
        #: Those of fetches that failed or were cancelled, and may have leased something.
        self._abandoned: dict[int, float] = {}
        self._latest_end = 0.0
        self._ending: asyncio.Task[None] | None = None

    @contextmanager
    def guard(self, lease: int, link: Link) -> Iterator[None]:
        """If the block fails or is cancelled, whatever is under the lease goes back."""
        try:
            yield
        except BaseException:
            self.abandon(lease, link)
            raise

    def hold(self, lease: int, count: int, ends: float) -> None:
        self._held[lease] = _Lease(count, ends)
        self._latest_end = ends

    def settled(self, deliveries: Iterable[Delivery]) -> None:
        for lease, count in Counter(delivery.receipt for delivery in deliveries).items():
            if held := self._held.get(lease):
                held.unsettled -= count
                if held.unsettled <= 0:
                    del self._held[lease]

    def abandon(self, lease: int, link: Link) -> None:
        """`link` is the fetch's, so that this comes after it."""

        async def try_now() -> None:
            with suppress(NexusError):  # the next fetch tries again
                await self.end_abandoned(link)

        held = self._held.pop(lease, None)
        self._abandoned.setdefault(lease, held.ends if held else self._latest_end)
        if self._ending is None or self._ending.done():
            self._ending = asyncio.create_task(try_now())

    async def end_abandoned(self, link: Link) -> None:
        while leases := dict(self._abandoned):
            await self._end(leases, link)
            for lease in leases:
                self._abandoned.pop(lease, None)

    async def end_all(self, link: Link) -> None:
        if self._ending is not None:
            self._ending.cancel()
        self._abandoned |= {lease: held.ends for lease, held in self._held.items()}
        self._held.clear()
        await self.end_abandoned(link)

    async def _end(self, leases: Mapping[int, float], link: Link) -> None:
        schema = self._installation.prefix
        await link.call(
            f"SELECT {schema}.nexus_end_leases(%s, %s, %s)",
            (self._queue, to_array(list(leases)), min(leases.values())),
            then=f"SELECT {schema}.nexus_flush()",
        )
