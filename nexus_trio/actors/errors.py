"""The errors of the actor system."""

from .._util.errors import NexusError


class AskError(NexusError):
    """The actor failed, stopped or moved on without replying."""


class DeadlockError(RuntimeError):
    """An actor was about to wait for something that only it could do."""


class AbandonedError(NexusError):
    """An actor left its loop, or cancelled it, with a message in hand."""
