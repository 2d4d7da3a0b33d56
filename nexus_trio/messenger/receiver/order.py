"""Keeping messages of one key in order. A message can have two: the broker's, and its route's."""

import itertools
from collections.abc import Hashable

from .group import ReceiverGroup
from .held import RUNNING, WAITING, Held
from .lanes import Lanes


class KeyOrder:
    """A message joins all of its lanes at once, so no two can ever wait for each other."""

    def __init__(self, group: ReceiverGroup) -> None:
        self._group = group
        self._by_broker_key = Lanes[Held]()

    def join(self, held: Held) -> None:
        held.in_lanes = True
        if (key := held.delivery.key) is not None and not self._by_broker_key.join(key, held):
            held.blockers += 1
        if held.route_key is not None and not self._group.lanes.join(held.route_key, held):
            held.blockers += 1

    def leave(self, held: Held) -> None:
        if not held.in_lanes:
            return
        held.in_lanes = False
        key, route_key = held.delivery.key, held.route_key
        if key is not None and (successor := self._by_broker_key.leave(key, held)):
            successor.unblock()
        if route_key is not None and (successor := self._group.lanes.leave(route_key, held)):
            successor.unblock()

    def followers(self, head: Held, room: int) -> list[Held]:
        """Start the messages right behind `head` that may share its batch."""
        group = self._group
        if not head.in_lanes or head.blockers or group.on_trial or head.dispatcher.closed:
            return []
        keys: list[tuple[Lanes[Held], Hashable]] = [
            (self._by_broker_key, head.delivery.key),
            (group.lanes, head.route_key),
        ]
        lanes = [each.lane(key) for each, key in keys if key is not None]
        behind = itertools.dropwhile(lambda row: row[0].stage is RUNNING, zip(*lanes, strict=False))
        found = []
        for row in itertools.islice(behind, min(room, group.budget)):
            held = row[0]
            if (
                row[-1] is not held  # another is between them in one of the lanes
                or (held.delivery.key, held.route_key) != (head.delivery.key, head.route_key)
                or (held.stage, held.blockers) != (WAITING, len(lanes))
                or (held.outlet, held.batch_limit) != (head.outlet, head.batch_limit)
                or held.delivery.recalled
                or held.delivery.suspect
            ):
                break
            found.append(held)
        for held in found:
            held.stage = RUNNING
            held.dispatcher.telemetry.open_span(held)
        head.dispatcher.aside -= len(found)
        group.spend(len(found))
        return found
