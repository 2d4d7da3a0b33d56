"""The fetch loop: the part of a receiver that fails when the broker does, and is restarted."""

import trio

from .admission import admit
from .dispatcher import Dispatcher


async def take_in(dispatcher: Dispatcher) -> None:
    """Fetch whenever there is room, until the dispatcher closes."""
    try:
        await _fetch(dispatcher)
    finally:
        if dispatcher.priority is not None:  # a broker that is away must not starve the others
            dispatcher.priority.expect_more(False)


async def _fetch(dispatcher: Dispatcher) -> None:
    receiver, config, leases = dispatcher.receiver, dispatcher.config, dispatcher.settler.leases
    priority = dispatcher.priority
    # Actors spawned along with this one open their loops first, so the first fetch fills them.
    await trio.lowlevel.checkpoint()
    while not dispatcher.closed:
        if dispatcher.fatal is not None:
            error, dispatcher.fatal = dispatcher.fatal, None
            raise error
        # After a stall, our own leases may have run out, and we would fetch those messages again.
        await leases.renew_if_due()
        if (room := _room(dispatcher)) <= 0:
            if priority is not None and priority.outranked:
                priority.expect_more(True)  # it must have its look before a lower one goes on
            elif priority is not None and len(dispatcher.held) == dispatcher.aside:
                priority.expect_more(False)  # it is full of messages that wait
            await dispatcher.room_wakeup.wait()
            continue

        asked_at = trio.current_time()
        dispatcher.freed_a_key = False
        deliveries = await dispatcher.contact.get(
            room, config.max_bytes_in_flight - dispatcher.held_bytes
        )
        dispatcher.ran_dry = not deliveries and not dispatcher.freed_a_key
        if priority is not None:
            priority.fetched(may_have_more=not dispatcher.ran_dry)
        if deliveries:
            dispatcher.group.fetched += len(deliveries)
            leases.taken(asked_at)
            admit(dispatcher, deliveries)
            await trio.lowlevel.checkpoint()
        elif dispatcher.ran_dry:
            dispatcher.group.notice_idle()
            if dispatcher.group.flush_when_dry:
                dispatcher.outlets.flush()
            if not dispatcher.closed and dispatcher.fatal is None:
                with trio.CancelScope() as dispatcher.idle_wait:
                    await receiver.wait(config.poll_interval)


def _room(dispatcher: Dispatcher) -> int:
    config, group, held = dispatcher.config, dispatcher.group, len(dispatcher.held)
    priority = dispatcher.priority
    if dispatcher.closed or dispatcher.outlets.blocked or (priority and priority.outranked):
        return 0
    if held >= config.max_in_flight or dispatcher.held_bytes >= config.max_bytes_in_flight:
        dispatcher.outlets.flush()
        return 0
    busy = held - dispatcher.aside
    return min(
        dispatcher.window.room(dispatcher.outlets.slots(), busy, trio.current_time()),
        config.max_in_flight - held,
        group.budget - len(group.line) + (priority.unstarted_below() if priority else 0),
    )
