"""One connection to the primary: every call is bounded, and a later one reconnects."""

import asyncio
import functools
import hashlib
import json
import math
import re
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError, ResponseError

from .connection import Argument, Command, Connection
from .primary import Primary
from .settings import Settings

#: Redis serves nobody else during a script, so each deals with this many entries at most.
BATCH = 2000
# The scripts take these by position: see common.lua and index.lua.
_GROUP_KEYS = ("requeued", "records", "lines", "ready", "deferred", "held", "index", "overdue")
# What a server says that is the primary no longer. Redis 6.2 has the code inside a script's error.
_DEMOTED = re.compile(r"(?:^|: -)(?:READONLY|MASTERDOWN|NOREPLICAS|UNBLOCKED) ")


class Link:
    """It repeats no command that may have run.

    A call with `on=` goes over that connection or fails, since another may lead to a server that
    lacks the latest writes.
    """

    def __init__(self, primary: Primary, settings: Settings, consumer: str) -> None:
        self.primary = primary
        #: The last one that was made.
        self.connection: Connection | None = None
        self._turn = asyncio.Lock()
        self.stream = stream = settings.stream
        self.failed = f"{stream}__failed"
        group_keys = [f"{stream}__{part}__{settings.group}" for part in _GROUP_KEYS]
        self.requeued = group_keys[0]
        options = {
            "group": settings.group,
            "names_group": settings.names_group,
            "consumer": consumer,
            "foreign_lease": str(milliseconds(settings.foreign_lease)),
            "max_entries": str(settings.max_entries),
            "auto_setup": settings.auto_setup,
            "delete_after_ack": settings.delete_after_ack,
            "delete_after_reject": settings.delete_after_reject,
        }
        self.keys = (stream, f"{stream}__queue", self.failed, *group_keys)
        self._common: Command = (len(self.keys), *self.keys, json.dumps(options))

    async def run(self, script: str, *args: Argument, on: Connection | None = None) -> Any:
        """Run one of the scripts in `lua/`."""
        return (await self.run_before([], script, *args, on=on))[0]

    async def run_before(
        self,
        commands: list[Command],
        script: str,
        *args: Argument,
        blocks: float = 0,
        on: Connection | None = None,
    ) -> list[Any]:
        """The replies to a script and to the `commands` after it, in one round trip."""
        call = self.script_call(script, *args)
        replies = await self.exchange(call, *commands, blocks=blocks, on=on)
        if isinstance(replies[0], NoScriptError):
            call = ("EVAL", _script(script)[0], *self._common, *args)
            replies = await self.exchange(call, *commands, blocks=blocks, on=on)
        return self.checked(replies)

    def script_call(self, script: str, *args: Argument) -> Command:
        return "EVALSHA", _script(script)[1], *self._common, *args

    async def call(self, *command: Argument, blocks: float = 0) -> Any:
        return self.checked(await self.exchange(command, blocks=blocks))[0]

    async def exchange(
        self, *commands: Command, blocks: float = 0, on: Connection | None = None
    ) -> list[Any]:
        """The replies, with a `ResponseError` for each command that the server refused."""
        async with self._turn:
            replies = await self._exchange(commands, blocks, on)
            if on is None and says_demoted(replies[0]):  # it wrote nothing, so try its successor
                replies = await self._exchange(commands, blocks, on)
            return replies

    def checked(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, ResponseError):
                raise self.primary.error(str(reply))
        return replies

    async def connect(self) -> Connection:
        async with self._turn:
            return await self._connect()

    async def close(self) -> None:
        if self.connection is not None:
            await self.connection.disconnect()

    async def _exchange(
        self, commands: tuple[Command, ...], blocks: float, on: Connection | None
    ) -> list[Any]:
        if on is not None and not await on.is_usable():
            raise self.primary.error("the connection was lost")
        connection = on or await self._connect()
        replies = await self.primary.exchange(connection, commands, blocks)
        if any(map(says_demoted, replies)):
            await connection.disconnect()
        return replies

    async def _connect(self) -> Connection:
        if self.connection is None or not await self.connection.is_usable():
            await self.close()
            self.connection = await self.primary.dial()
        return self.connection


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e12) * 1000)  # as much as Lua's numbers hold exactly


def says_demoted(reply: object) -> bool:
    if not isinstance(reply, ResponseError):
        return False
    return bool(_DEMOTED.search(f"{reply.status_code} {reply}"))


@functools.cache
def _script(name: str) -> tuple[bytes, str]:
    """Redis's scripts cannot import, so the first line of each names the parts to send with it."""
    folder = files(__package__) / "lua"
    script = (folder / f"{name}.lua").read_bytes()
    parts = script.splitlines()[0].decode().removeprefix("-- uses:").split()
    source = b"".join((folder / "lib" / f"{part}.lua").read_bytes() for part in parts) + script
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
