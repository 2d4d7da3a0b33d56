"""Asking Redis Sentinel where the primary is, and which replica would take its place."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from .connection import Connection
from .settings import Address, Settings

#: A sentinel promotes no replica that has been silent for longer than this.
_PROMOTABLE_MS = 5000
#: Nor one that lost its primary more than this many times `down-after-milliseconds` ago.
_STALE_FACTOR = 10
#: It pings all nodes every second. This is shorter than the above, so that a sentinel which is cut
#: off finds that out before it writes off the replicas on the other side.
_IN_TOUCH_MS = 3000
_FRESH_SECONDS = 1

_State = Mapping[str, Any]


class Sentinels:
    def __init__(self, settings: Settings, service: str) -> None:
        self._service = service
        self._clients: list[redis.asyncio.Redis] = [
            _Client(settings, address) for address in settings.addresses
        ]
        #: How many replicas they know of, well or not.
        self.replica_count = 0
        self._successors: tuple[Address | None, float, set[Address]] = None, -math.inf, set()

    async def find_primary(self) -> Address:
        """Asks one after another, beginning with the last that answered."""
        # A manager reorders its list, and two searches in one list could drop a sentinel from it.
        manager = _Manager([])
        manager.sentinels = list(self._clients)
        address = Address(*await manager.discover_master(self._service))
        self._clients, self.replica_count = manager.sentinels, manager.replica_count
        return address

    async def successors(self, primary: Address) -> set[Address]:
        """The replicas of which a failover now would promote the one that has the most.

        Only a sentinel that hears the primary, and most of the other sentinels, can tell.
        """
        asked_about, asked_at, found = self._successors
        if asked_about == primary and time.monotonic() < asked_at + _FRESH_SECONDS:
            return found
        errors = []
        for client in list(self._clients):
            try:
                asked_at, found = time.monotonic(), await self._ask_successors(client, primary)
            except (RedisError, OSError) as error:
                errors.append(f"{client!r}: {error}")
            else:
                self._successors = primary, asked_at, found
                return found
        raise RedisError(f"no sentinel can rule out a failover ({'; '.join(errors)})")

    async def _ask_successors(self, client: Any, primary: Address) -> set[Address]:
        state = (await client.sentinel_masters()).get(self._service)
        if not state or _address(state) != primary or "failover_in_progress" in state["flags"]:
            raise RedisError("it has another primary, or is choosing one")
        if not _answers(state, _IN_TOUCH_MS):
            raise RedisError("it does not hear the primary")
        others = await client.sentinel_sentinels(self._service)
        if 2 * (1 + sum(_answers(each, _IN_TOUCH_MS) for each in others)) <= 1 + len(others):
            raise RedisError("it is cut off from the other sentinels")
        stale_ms = _STALE_FACTOR * state["down-after-milliseconds"]
        priorities = {
            _address(each): each["slave-priority"]
            for each in await client.sentinel_slaves(self._service)
            if _answers(each, _PROMOTABLE_MS)
            and each["runid"]  # or it has never answered
            and each["master-link-down-time"] <= stale_ms
        }
        first = min(filter(None, priorities.values()), default=None)  # 0 means never
        return {address for address, priority in priorities.items() if priority == first}

    def doubt(self) -> None:
        """What the last one said was no use, and it may be cut off from the others."""
        self._clients.append(self._clients.pop(0))

    async def close(self) -> None:
        for client in self._clients:
            await client.connection_pool.disconnect()


def _address(state: _State) -> Address:
    return Address(state["ip"], state["port"])


def _answers(state: _State, within_ms: int) -> bool:
    is_down = state["is_sdown"] or state["is_disconnected"]
    return not is_down and state["last-ok-ping-reply"] <= within_ms


class _Manager(redis.asyncio.Sentinel):
    replica_count = 0

    def check_master_state(self, state: dict[str, Any], service_name: str) -> bool:
        """The sentinel that leads a failover names the old primary until the very end."""
        self.replica_count = state["num-slaves"]
        is_leaving = "failover_in_progress" in state["flags"]
        return not is_leaving and super().check_master_state(state, service_name)


class _Client(redis.asyncio.Redis):
    def __init__(self, settings: Settings, address: Address) -> None:
        self._address = address
        # A silent one must leave time to ask the rest.
        patience = settings.connect_timeout / (len(settings.addresses) + 1)
        pool = redis.asyncio.ConnectionPool(
            connection_class=_Connection, protocol=2, settings=settings, address=address,
            socket_timeout=patience, socket_connect_timeout=patience,
            retry=Retry(NoBackoff(), 0),
        )  # fmt: skip
        super().__init__(connection_pool=pool)

    def __repr__(self) -> str:
        return str(self._address)  # errors quote it


class _Connection(Connection):
    async def on_connect_check_health(self, check_health: bool = True) -> None:
        """The option `auth` may be meant for the primary alone, and a sentinel open to all."""
        await super().on_connect_check_health(check_health)
        if login := self._settings.sentinel_login:
            await self.send_command("AUTH", *login)
            with suppress(AuthenticationError, ResponseError):
                await self.read_response(disconnect_on_error=False)
