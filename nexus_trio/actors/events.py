"""What the system tells its `events` callable about actors."""

from collections.abc import Callable
from typing import Any

import attrs

EventListener = Callable[[Any], object]


@attrs.frozen
class ActorStarted:
    """The actor's task began. Sent once, however often it restarts."""

    path: str


@attrs.frozen
class ActorFailed:
    """A run of the actor ended with `error`."""

    path: str
    error: BaseException


@attrs.frozen
class ActorRestarted:
    """The actor's function is being called again; `restarts` counts this time too."""

    path: str
    restarts: int


@attrs.frozen
class ActorStopped:
    """The actor has ended for good."""

    path: str
