"""Immutable pictures of actors at one moment."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from .._util.errors import printable


@attrs.frozen
class ActorStatistics:
    """One actor's figures. `state` is running, restarting, stopping or stopped."""

    path: str
    state: str
    mailbox_depth: int
    mailbox_capacity: int
    in_hand: int
    restarts: int


@attrs.frozen
class ActorTree:
    """An actor and all below it. `str()` draws it, and iterating walks it, parents first."""

    actor: ActorStatistics
    children: tuple[ActorTree, ...]

    def __iter__(self) -> Iterator[ActorStatistics]:
        yield self.actor
        for child in self.children:
            yield from child

    def __str__(self) -> str:
        return "\n".join([printable(self.actor.path), *self._branches("")])

    def _branches(self, indent: str) -> Iterator[str]:
        for child in self.children:
            last, actor = child is self.children[-1], child.actor
            yield (
                f"{indent}{'└── ' if last else '├── '}{printable(actor.path.rpartition('/')[2])}"
                f"  {actor.state}, mailbox {actor.mailbox_depth}/{actor.mailbox_capacity},"
                f" restarts {actor.restarts}"
            )
            yield from child._branches(indent + ("    " if last else "│   "))
