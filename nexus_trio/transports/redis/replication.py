"""Writes that outlive a failover. Redis answers before its replicas have them, unless asked."""

import asyncio
import time
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..._util.logs import Logger, duration
from ...messenger.errors import TransportError
from .connection import Argument, Command, Connection, read_info
from .link import Link, milliseconds
from .permissions import Permissions
from .primary import Primary
from .settings import Address, Settings

logger = Logger("nexus_trio.transports")

_INFO: Command = ("INFO", "replication")
_LONGEST_WAIT = 1
_WATCH_SECONDS = 5


class Replicas:
    """How many replicas a write must reach: all that keep up, since any may be promoted.

    One that vanishes still counts until it is given up on, because promotion looks just like that.
    """

    def __init__(self, patience: float) -> None:
        self.expected = 0
        #: The most that there have been. Giving up on one does not stop it from being promoted.
        self.known = 0
        self._patience = patience
        self._history: str | None = None
        self._replaced_history: str | None = None
        self._given_up_at = -1

    def note(self, info: Mapping[str, str]) -> None:
        """Takes the fields of `INFO`."""
        if (history := info.get("master_replid")) != self._history:
            # A primary that has only just restarted may be about to be replaced.
            is_settled = int(info.get("uptime_in_seconds", 0)) >= self._patience
            if is_settled and info.get("master_replid2") == self._history:
                self.expected = 0  # it is the replica that we knew, and has yet to get its own
                self._replaced_history = self._history
            elif history == self._replaced_history:
                self.expected = self.known
            self._history, self._given_up_at = history, -1
        self.expected = max(self.expected, sum(map(self._keeps_up, _listed(info))))
        # A primary keeps a backlog for an hour after its last replica has left.
        self.known = max(self.known, self.expected, int(info.get("repl_backlog_active", 0)))

    def give_up(self, copies: int, info: Mapping[str, str]) -> None:
        """The others count again once they have got further than the primary is now."""
        self.expected = copies
        self._given_up_at = int(info.get("master_repl_offset", 0))

    def _keeps_up(self, replica: Mapping[str, str]) -> bool:
        return (
            replica.get("state") == "online"
            and int(replica.get("lag", 0)) <= self._patience
            and int(replica.get("offset", 0)) > self._given_up_at
        )


class Replication:
    """Waits for the replicas, and asks whether one that has vanished is the primary now."""

    def __init__(self, settings: Settings, primary: Primary, permissions: Permissions) -> None:
        self._primary = primary
        self._replicas = Replicas(settings.read_timeout)
        self._permissions = permissions
        self._patience = settings.read_timeout
        self._step = min(_LONGEST_WAIT, self._patience / 4)
        self._watching: asyncio.Task[None] | None = None

    async def start(self, link: Link) -> None:
        server = (await link.connect()).server
        if "connected_slaves" in server:  # or else it refuses INFO
            self._replicas.note(server)
            self._watching = asyncio.create_task(self._watch(link))

    def stop(self) -> None:
        if self._watching is not None:
            self._watching.cancel()

    @property
    def is_needed(self) -> bool:
        """Whether writes wait for replicas, and there may be one."""
        has_replicas = self._replicas.known or self._primary.watched_replicas
        return self._permissions.may_wait and bool(has_replicas)

    async def wait_for(self, connection: Connection | None, link: Link) -> None:
        """Until the replicas have what was written on `connection`, which stays free meanwhile."""
        await self.run(link, "empty_write")
        assert connection is not None
        assert link.connection is not None
        self._primary.require_same(connection, link.connection)

    async def run(self, link: Link, script: str, *args: Argument) -> Any:
        """Run a script, and return once the replicas have what it wrote. `link` is ours alone."""
        if not self._permissions.may_wait:
            return await link.run(script, *args)
        expected = self._replicas.expected
        commands = [self._wait(expected), _INFO] if expected else [_INFO]
        answer, *copies, reply = await link.run_before(commands, script, *args, blocks=self._step)
        assert link.connection is not None
        await self._confirm(link, link.connection, sum(copies), reply)
        return answer

    async def _watch(self, link: Link) -> None:
        """An old primary that nobody has demoted would leave a worker idle for good."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(TransportError):  # the program's own calls report an outage
                connection = await link.connect()
                [reply] = link.checked(await link.exchange(_INFO, on=connection))
                connected = int(self._note(connection, reply).get("connected_slaves", 0))
                if connected < self._replicas.known:
                    await self._primary.require_current(connection)

    async def _confirm(self, link: Link, connection: Connection, copies: int, reply: bytes) -> None:
        replicas, deadline = self._replicas, time.monotonic() + self._patience
        info, rounds = self._note(connection, reply), 0
        while True:
            if copies < replicas.expected and rounds:
                await self._primary.require_current(connection)
            is_late = rounds and time.monotonic() >= deadline
            if copies >= replicas.expected or is_late:
                try:
                    await self._require_safe(connection, copies, info)
                    break
                except TransportError:
                    if is_late:
                        raise
                await self._primary.require_current(connection)
            wait = self._wait(max(replicas.expected, copies + 1))
            replies = await link.exchange(wait, _INFO, blocks=self._step, on=connection)
            copies, reply = link.checked(replies)
            info, rounds = self._note(connection, reply), rounds + 1
        if copies < replicas.expected:
            logger.warning(
                "%d of Redis's %d replica(s) did not confirm a write within %s. Sends go on "
                "without them until they catch up, and a failover to one would lose those.",
                replicas.expected - copies, replicas.expected, duration(self._patience),
            )  # fmt: skip
            replicas.give_up(copies, info)

    async def _require_safe(
        self, connection: Connection, copies: int, info: Mapping[str, str]
    ) -> None:
        """Raise if the sentinels could now promote a replica that lacks the write.

        One that is copying the whole data set is let off, since that may take minutes.
        """
        if copies >= self._primary.watched_replicas:
            return
        successors = await self._primary.successors(connection)
        listed = sorted(_listed(info), key=lambda each: -int(each["offset"]))
        lacking = successors - {_address(each) for each in listed if each["state"] != "online"}
        if lacking and successors.isdisjoint(map(_address, listed[:copies])):
            raise self._primary.error(
                f"the replica {min(lacking)} did not confirm a write within "
                f"{duration(self._patience)}, and the sentinels could promote it"
            )

    def _note(self, connection: Connection, reply: bytes) -> Mapping[str, str]:
        self._replicas.note(info := ChainMap(read_info(reply), connection.server))
        return info

    def _wait(self, copies: int) -> Command:
        return "WAIT", copies, milliseconds(self._step)


def _listed(info: Mapping[str, str]) -> list[dict[str, str]]:
    """The fields of each replica that is connected."""
    lines = (info.get(f"slave{n}", "") for n in range(int(info.get("connected_slaves", 0))))
    return [dict(pair.partition("=")[::2] for pair in line.split(",")) for line in lines]


def _address(replica: Mapping[str, str]) -> Address:
    return Address(replica["ip"], int(replica["port"]))
