"""From fetched bytes to a message in line for its target, or to one that is rejected."""

import logging
from collections.abc import Sequence
from typing import Any

from ..._util.errors import NexusError, describe
from ..envelope import Delivery, Tombstone, UnknownMessage, text_or_bytes
from ..errors import UnknownTypeError
from ..failed import Failure
from ..routing import MapMessageRouter
from ..transport import too_large
from .dispatcher import Dispatcher
from .held import SETTLING, WAITING, Held
from .outlets import Outlet


def admit(dispatcher: Dispatcher, deliveries: Sequence[Delivery]) -> None:
    """Decode and route what was fetched, and put it in line."""
    dispatcher.telemetry.refresh()
    receiver, line = dispatcher.receiver, dispatcher.group.line
    decode, size_limit = receiver.serializer.decode, receiver.max_message_size
    by_class: dict[type, Outlet] = {}
    aside, priority = dispatcher.aside, dispatcher.priority
    for delivery in deliveries:
        held = Held(dispatcher, delivery)
        dispatcher.held[held] = None
        body = delivery.body or b""
        dispatcher.held_bytes += len(body)
        if dispatcher.closed or dispatcher.fatal is not None or delivery.recalled:
            dispatcher.hand_back(held)
            continue
        try:
            if len(body) > size_limit:
                raise too_large(body, size_limit)
            if delivery.body is None:
                held.message = message = Tombstone(text_or_bytes(delivery.key))
            else:
                held.message = message = decode(body, delivery.headers)
            held.outlet = by_class.get(type(message)) or _route(dispatcher, held, by_class)
            if dispatcher.has_route_keys:
                held.route_key = _route_key(dispatcher, message)
        except Exception as error:
            _reject(dispatcher, held, error)
            continue
        if delivery.key is not None or held.route_key is not None:
            dispatcher.order.join(held)
        if held.blockers:
            held.stage = WAITING
            dispatcher.aside += 1
            if priority is not None:
                priority.waits_for_key(held)
        else:
            line.append(held)
            if priority is not None:
                priority.lined_up(held)
    dispatcher.group.advance()
    if dispatcher.aside > aside:
        dispatcher.outlets.nudge()


def _route(dispatcher: Dispatcher, held: Held, by_class: dict[type, Outlet]) -> Outlet:
    if (target := dispatcher.router.route(held.envelope)) is None:
        raise UnknownTypeError(f"no route for {type(held.message).__name__}")
    outlet = dispatcher.outlets.get(target)
    if type(dispatcher.router) is MapMessageRouter:  # it looks at nothing but the class
        by_class[type(held.message)] = outlet
    return outlet


def _route_key(dispatcher: Dispatcher, message: object) -> Any:
    route = dispatcher.find_route and dispatcher.find_route(message)
    key = route.key(message) if route and route.key else None
    hash(key)  # fail here, where it parks only this message
    return key


def _reject(dispatcher: Dispatcher, held: Held, error: Exception) -> None:
    """The message is unroutable or undecodable."""
    delivery = held.delivery
    if not hasattr(held, "message"):
        held.message = UnknownMessage(delivery.headers.get("type"), delivery.body)
    if isinstance(error, UnknownTypeError) and dispatcher.dead_letter_outlet is not None:
        held.outlet = dispatcher.dead_letter_outlet
        dispatcher.group.line.append(held)
        return
    dispatcher.log.log(
        logging.WARNING, "Message %s is parked unhandled: %s", delivery.id, describe(error),
        error=error,
    )  # fmt: skip
    dispatcher.telemetry.open_span(held)
    dispatcher.telemetry.close_span(held, "rejected", error)
    ours = isinstance(error, NexusError)
    held.failure = (
        Failure(delivery, describe(error)) if ours else Failure.from_error(delivery, error)
    )
    dispatcher.set_aside(held, SETTLING)
    dispatcher.settler.rejections.put(held)
