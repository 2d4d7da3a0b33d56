"""What an operator has paused. It is kept in the broker, so it holds for every worker."""

from collections.abc import Callable, Mapping

import attrs
import msgspec

from .state import FOR_GOOD, SharedState, Swap, entry_name


@attrs.frozen
class Paused:
    """It is false if nothing is paused."""

    everything: bool = False
    #: By their names on the wire.
    types: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self.everything or bool(self.types)

    def __str__(self) -> str:
        return "everything" if self.everything else ", ".join(sorted(self.types)) or "nothing"


class Pauses:
    """Those of one group of workers. Other groups on the same queue go on."""

    def __init__(self, state: SharedState, attributes: Mapping[str, str]) -> None:
        self.state = state
        group = attributes.get("messaging.consumer.group.name", "")
        self._name = entry_name("paused", group.encode(errors="surrogatepass"))

    async def read(self) -> Paused:
        return _decode(*await self.state.read([self._name]))

    async def pause(self, type: str | None) -> Paused:
        if type is None:
            return await self._change(lambda old: Paused(True, old.types))
        return await self._change(lambda old: Paused(old.everything, old.types | {type}))

    async def resume(self, type: str | None) -> Paused:
        if type is None:
            return await self._change(lambda old: Paused())
        return await self._change(lambda old: Paused(old.everything, old.types - {type}))

    async def _change(self, change: Callable[[Paused], Paused]) -> Paused:
        while True:  # another operator may be at it too
            [old] = await self.state.read([self._name])
            new = change(_decode(old))
            if await self.state.swap(Swap(self._name, old, msgspec.json.encode(new), FOR_GOOD)):
                return new


def _decode(raw: bytes | None) -> Paused:
    return Paused() if raw is None else msgspec.json.decode(raw, type=Paused)
