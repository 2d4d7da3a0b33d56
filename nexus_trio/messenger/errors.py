"""What goes wrong with messages and brokers."""

from .._util.errors import ConfigurationError, NexusError


class TransportError(NexusError):
    """The broker could not be reached, or refused. A later call may work."""


class MessageError(NexusError, ValueError):
    """A message cannot be encoded or decoded, or is too large."""


class TooLargeError(MessageError):
    """A body is over the transport's `max_message_size`."""


class UnknownTypeError(MessageError):
    """The serializer was not given a type of this name, so the message is unroutable."""


class TargetStoppedError(NexusError):
    """A receiver has messages for an actor that has stopped for good."""


class WrongDatabaseError(ConfigurationError):
    """The connection that was given to `send` is not to the database that has the queue."""
