"""What goes wrong with messages and brokers."""

from .._util.errors import ConfigurationError, NexusError


class TransportError(NexusError):
    """The broker could not be reached, or refused. A later call may work."""


class PurgeError(TransportError):
    """A purge failed after it had deleted `removed` messages. Its last step may have gone too."""

    def __init__(self, cause: str, removed: int) -> None:
        super().__init__(cause, removed)
        self.removed = removed

    def __str__(self) -> str:
        return f"the purge had removed at least {self.removed} when it failed: {self.args[0]}"


class MessageError(NexusError, ValueError):
    """A message cannot be encoded or decoded, or is too large."""


class TooLargeError(MessageError):
    """A body is over the transport's `max_message_size`."""


class UnknownTypeError(MessageError):
    """The serializer was not given a type of this name, so the message is unroutable."""


class MixedBatchError(NexusError):
    """These messages cannot share a batch. No work on them has failed."""


class TargetStoppedError(NexusError):
    """A receiver has messages for an actor that has stopped for good."""


class WrongDatabaseError(ConfigurationError):
    """The connection that was given to `send` is not to the database that has the queue."""
