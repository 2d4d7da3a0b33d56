"""What the decorators register, and the actor that runs a handler."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ..actors.context import ActorContext, Behavior


@attrs.frozen
class Registration:
    """An actor to spawn, and the message types to route to it."""

    name: str
    types: tuple[type, ...]
    behavior: Behavior[Any]
    #: Whether the behavior's second argument is the lifespan's value.
    takes_state: bool = False


@attrs.frozen
class HandlerActor:
    """Calls `function` for each message. An error fails that message, and nothing else."""

    function: Callable[[Any], Awaitable[object]]

    async def __call__(self, ctx: ActorContext[Any]) -> None:
        function = self.function
        async for message in ctx:
            try:
                await function(message)
            except Exception as error:
                ctx.fail(error)
