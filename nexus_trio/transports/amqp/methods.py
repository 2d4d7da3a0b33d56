"""The AMQP methods that name a queue or an exchange.

pamqp refuses most characters in a name. RabbitMQ takes any, and Symfony's users name queues after
PHP classes, with their backslashes.
"""

from typing import TypeVar, cast

from pamqp.base import Frame
from pamqp.commands import Basic, Exchange, Queue

F = TypeVar("F", bound=Frame)


def _unchecked(method: type[F]) -> type[F]:
    return cast(type[F], type(method.__name__, (method,), {"validate": lambda self: None}))


DeclareExchange = _unchecked(Exchange.Declare)
DeleteExchange = _unchecked(Exchange.Delete)
BindExchange = _unchecked(Exchange.Bind)
DeclareQueue = _unchecked(Queue.Declare)
DeleteQueue = _unchecked(Queue.Delete)
PurgeQueue = _unchecked(Queue.Purge)
BindQueue = _unchecked(Queue.Bind)
Consume = _unchecked(Basic.Consume)
Get = _unchecked(Basic.Get)
Publish = _unchecked(Basic.Publish)


def describe(method: Frame) -> str:
    """Its name, and the queue or the exchange that it is about."""
    subject = getattr(method, "queue", None) or getattr(method, "exchange", None)
    return f"{method.name} for {subject!r}" if subject else str(method.name)
