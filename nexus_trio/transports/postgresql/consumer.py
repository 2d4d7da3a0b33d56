"""Settling messages, on a connection that no send or fetch can hold up."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...messenger.envelope import Delivery
from ...messenger.failed import Failure
from .batch import storable, storable_delay
from .fetcher import Fetcher
from .installation import Installation
from .leases import Leases
from .link import Link
from .settings import Settings
from .wire import to_array, to_json


class Consumer:
    def __init__(self, settings: Settings, installation: Installation) -> None:
        self.link = Link(settings, installation.greet)
        self.leases = Leases(settings.queue, installation)
        self.fetcher = Fetcher(settings, installation, self.leases)
        self.get = self.fetcher.get
        self._settings = settings
        self._installation = installation

    async def ack(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("nexus_ack", deliveries)

    async def reject(self, failures: Sequence[Failure]) -> list[Delivery]:
        reasons = [(int(f.delivery.attempts), _raw(f.error), _raw(f.traceback)) for f in failures]
        return await self._settle("nexus_park", [f.delivery for f in failures], to_json(reasons))

    async def release(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        lost = await self._settle("nexus_store", deliveries, _notes(deliveries), "returned")
        self.fetcher.announce()
        return lost

    async def defer(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._settle("nexus_store", deliveries, _notes(deliveries), "delayed")

    async def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return await self._call("nexus_renew", deliveries, self._settings.redeliver_timeout)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        notes = [_note(delivery, count) for delivery, count in attempts.items()]
        await self._call("nexus_store", list(attempts), to_json(notes), "leased")

    async def _settle(
        self, function: str, deliveries: Sequence[Delivery], *values: Any
    ) -> list[Delivery]:
        lost = await self._call(function, deliveries, *values)
        self.leases.settled(deliveries)
        if any(delivery.key is not None for delivery in deliveries):
            self.fetcher.announce()  # the next of its key may be free now
        return lost

    async def _call(
        self, function: str, deliveries: Sequence[Delivery], *values: Any
    ) -> list[Delivery]:
        schema = self._installation.prefix
        ids, leases = [d.id for d in deliveries], [d.receipt for d in deliveries]
        [lost] = await self.link.call(
            f"SELECT {schema}.{function}(%s, %s, %s{', %s' * len(values)})",
            (self._settings.queue, to_array(ids), to_array(leases), *values),
            then=f"SELECT {schema}.nexus_flush()",
        )
        return [deliveries[position - 1] for position in lost]


def _note(delivery: Delivery, attempts: int) -> tuple[int, int, float]:
    return int(attempts), int(delivery.crashes), storable_delay(delivery.delay)  # and not bools


def _notes(deliveries: Sequence[Delivery]) -> str:
    """For messages that are handed back."""
    return to_json([
        (*_note(d, d.attempts), d.suspect, d.type_name and storable(d.type_name))
        for d in deliveries
    ])  # fmt: skip


def _raw(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
