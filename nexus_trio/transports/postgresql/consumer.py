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
from .wire import runs, to_array, to_json


class Consumer:
    def __init__(self, settings: Settings, installation: Installation) -> None:
        self.link = Link(settings, installation.greet)
        self.leases = Leases(settings.queue, installation)
        self.fetcher = Fetcher(settings, installation, self.leases)
        self.get = self.fetcher.get
        self._settings = settings
        self._installation = installation

    async def ack(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        ids, leases = _ids_and_leases(deliveries)
        found = runs(ids, leases)
        columns = zip(*((ids[a], ids[z], leases[a], a + 1) for a, z in found), strict=True)
        return self._settled(deliveries, await self._call("nexus_ack", deliveries, *columns))

    async def reject(self, failures: Sequence[Failure]) -> list[Delivery]:
        deliveries = [failure.delivery for failure in failures]
        reasons = [(int(f.delivery.attempts), _raw(f.error), _raw(f.traceback)) for f in failures]
        lost = await self._call(
            "nexus_park", deliveries, *_ids_and_leases(deliveries), to_json(reasons)
        )
        return self._settled(deliveries, lost)

    async def release(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        lost = await self._store(deliveries, _notes(deliveries), "returned")
        self.fetcher.handed_back()
        return self._settled(deliveries, lost)

    async def defer(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        lost = await self._store(deliveries, _notes(deliveries), "delayed")
        return self._settled(deliveries, lost)

    async def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        seconds = self._settings.redeliver_timeout
        return await self._call("nexus_renew", deliveries, *_ids_and_leases(deliveries), seconds)

    async def record_attempts(self, attempts: Mapping[Delivery, int]) -> None:
        notes = [_note(delivery, count) for delivery, count in attempts.items()]
        await self._store(list(attempts), to_json(notes), "leased")

    async def _store(
        self, deliveries: Sequence[Delivery], notes: str, state: str
    ) -> list[Delivery]:
        return await self._call(
            "nexus_store", deliveries, *_ids_and_leases(deliveries), notes, state
        )

    async def _call(
        self, function: str, deliveries: Sequence[Delivery], *values: str | float | Sequence[Any]
    ) -> list[Delivery]:
        """Returns the deliveries that were no longer ours."""
        if not deliveries:
            return []
        schema = self._installation.prefix
        written = [
            each if isinstance(each, str | int | float) else to_array(each) for each in values
        ]
        [lost] = await self.link.call(
            f"SELECT {schema}.{function}(%s{', %s' * len(values)})",
            (self._settings.queue, *written),
            then=f"SELECT {schema}.nexus_flush()",
        )
        return [deliveries[position - 1] for position in lost]

    def _settled(self, deliveries: Sequence[Delivery], lost: list[Delivery]) -> list[Delivery]:
        self.leases.settled(deliveries)
        if any(delivery.key is not None for delivery in deliveries):
            self.fetcher.announce()  # the next of its key may be free now
        return lost


def _ids_and_leases(deliveries: Sequence[Delivery]) -> tuple[list[Any], list[int]]:
    return [each.id for each in deliveries], [each.receipt for each in deliveries]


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
