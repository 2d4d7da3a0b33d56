"""Where each message goes, and the last step to each kind of target."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import attrs
import trio
from opentelemetry.context import attach, detach

from ...actors.inbox import Inbox, PlainTracked, Source, Tracked
from ...actors.mailbox import EnqueueResult
from ...actors.ref import ActorRef, inbox_of
from ..envelope import Delivery, Envelope
from ..errors import UnknownTypeError
from ..retry import RetryPolicy
from ..routing import MapMessageRouter, MessageRouter, Target, require_target
from ..type_names import type_name
from .config import AckPolicy, ReceiverActorConfig, UnroutablePolicy
from .rules.window import Pool

_ACCEPTED = EnqueueResult.ACCEPTED
_NO_SOURCE = Source[Tracked]()

Labels: TypeAlias = tuple[str | None, str | None]


class Adapter:
    """Offers messages to one target. The outcome of an accepted one goes to its source."""

    offer: Callable[[Tracked], EnqueueResult]
    #: The target's, if it is an actor.
    inbox: Inbox | None = None

    def __init__(self, target: Any) -> None:
        self.target = target
        #: The message that the target has refused, and those that wait behind it.
        self.backlog: deque[Any] = deque()


class _ToActor(Adapter):
    """The actor's loop reports the outcome."""

    def __init__(self, target: object, inbox: Inbox) -> None:
        super().__init__(target)
        self.inbox = inbox
        self.offer = inbox.deliver


class _AckOnAccept(Adapter):
    """For a target that is no actor, or for `AckPolicy.ON_ENQUEUE`."""

    def __init__(self, target: Any, inbox: Inbox | None) -> None:
        super().__init__(target)
        self.inbox = inbox
        self.offer = self._offer

    def _offer(self, item: Tracked) -> EnqueueResult:
        if not item.source.start(item):
            return _ACCEPTED
        try:
            if self.inbox is None:
                result = EnqueueResult(self.target.offer(item.message))
            else:  # from the mailbox on, it is a local message
                result = self.inbox.deliver(PlainTracked(item.message, _NO_SOURCE, item.context))
        except Exception as error:
            item.source.failed(item, error, 1)
            return _ACCEPTED
        if result is _ACCEPTED:
            item.source.handled(item)
        return result


class _ByTelling(Adapter):
    """For a target with only `tell`, which may wait: a task tells it one message after another."""

    def __init__(self, target: Any, nursery: trio.Nursery) -> None:
        super().__init__(target)
        self._nursery = nursery
        self._queue: deque[Tracked] = deque()
        self.offer = self._offer

    def _offer(self, item: Tracked) -> EnqueueResult:
        self._queue.append(item)
        if len(self._queue) == 1:
            self._nursery.start_soon(self._tell_each)
        return _ACCEPTED

    async def _tell_each(self) -> None:
        while self._queue:
            item = self._queue[0]
            if item.source.start(item):
                await self._tell(item)
            self._queue.popleft()

    async def _tell(self, item: Tracked) -> None:
        token = None if item.context is None else attach(item.context)
        try:
            await self.target.tell(item.message)
        except Exception as error:
            item.source.failed(item, error, 1)
        except BaseException:
            item.source.unfinished(item)
            raise
        else:
            item.source.handled(item)
        finally:
            if token is not None:
                detach(token)


@attrs.frozen
class Destination:
    """All that routing says about a message."""

    adapter: Adapter
    pool: Pool
    key: Callable[[Any], Hashable] | None
    retry: RetryPolicy
    #: The names of its handler and its type, for logs and counters.
    labels: Labels = (None, None)


class Targets:
    """The targets of one receiver, in pools.

    A broker can only tell messages apart by type. So each target has a pool of its own only if the
    router looks at nothing but the class.
    """

    def __init__(
        self,
        router: MessageRouter,
        config: ReceiverActorConfig,
        dead_letters: Target | None,
        nursery: trio.Nursery,
        on_growth: Callable[[], None],
    ) -> None:
        self._router = router
        self._config = config
        self._nursery = nursery
        self._on_growth = on_growth
        self._map = router if isinstance(router, MapMessageRouter) else None
        self._is_by_class = self._map is not None and self._map.routes_by_class
        routes = self._map.routes if self._map else ()
        keyed = {id(route.target) for route in routes if route.key}
        self.has_route_keys = bool(keyed)

        #: For messages with no route. It has no slots.
        self.unrouted = Pool()
        self._shared = Pool(keyed=self.has_route_keys and not self._is_by_class)
        # These two go by `id(target)`, since a target need not be hashable.
        self._own_pools = {
            target: Pool(keyed=target in keyed)
            for target in [id(route.target) for route in routes if self._is_by_class]
        }
        self._adapters: dict[Pool, dict[int, Adapter]] = {
            pool: {} for pool in (self._shared, *self._own_pools.values())
        }
        self.pools = [self.unrouted, *self._adapters]
        self.by_class: dict[type, Destination] = {}
        self.labels = [self._destination(each.target, each.message_type).labels for each in routes]
        self.dead_letters: Destination | None = None
        if dead_letters is not None and config.unroutable_policy is UnroutablePolicy.DEAD_LETTERS:
            adapter = self._adapt(dead_letters, AckPolicy.ON_ENQUEUE)
            self.dead_letters = Destination(adapter, self.unrouted, None, config.retry)

    def route(self, message: object, delivery: Delivery) -> Destination:
        if (target := self._router.route(Envelope(message, delivery))) is None:
            raise UnknownTypeError(f"no route for {type(message).__name__}")
        destination = self._destination(target, type(message))
        if self._is_by_class:
            self.by_class[type(message)] = destination
        return destination

    def follow(self, pool: Pool, inbox: Inbox) -> None:
        """A message was forwarded to `inbox`, so its slots count too."""
        adapters = self._adapters[pool]
        if id(inbox) not in adapters:
            adapters[id(inbox)] = _ToActor(inbox, inbox)
            self._on_growth()

    def count_slots(self, *, in_use: bool) -> None:
        """Bring the pools up to date, and forget the targets that have come and gone."""
        for pool, adapters in self._adapters.items():
            slots = 0
            for key, adapter in list(adapters.items()):
                if adapter.inbox is not None and adapter.inbox.accepting:
                    slots += adapter.inbox.slots
                    adapter.inbox.call_when_slots_grow(self._on_growth)
                elif adapter.inbox is None and self._is_by_class:
                    slots += 1
                elif not adapter.backlog and (not in_use or len(adapters) > 10_000):
                    del adapters[key]
            is_used = pool is not self._shared or not self._own_pools
            pool.slots = max(slots, 1) if is_used else 0

    def any_is_free(self) -> bool:
        """Whether a handler is waiting for a message."""
        return any(
            adapter.inbox.waiting_loops if adapter.inbox else not adapter.backlog
            for adapters in self._adapters.values()
            for adapter in adapters.values()
        )

    def inboxes(self) -> list[Inbox]:
        adapters = (each for of_pool in self._adapters.values() for each in of_pool.values())
        return [each.inbox for each in adapters if each.inbox]

    def flush(self) -> None:
        """Nothing more will be offered for now, so batches should not wait to fill."""
        for inbox in self.inboxes():
            inbox.flush()

    def _destination(self, target: Target, cls: type) -> Destination:
        pool = self._own_pools.get(id(target), self._shared)
        pool.types.add(type_name(cls))
        adapters = self._adapters[pool]
        key = id(inbox_of(target) if isinstance(target, ActorRef) else target)
        if key not in adapters or adapters[key].target is not target:
            adapters[key] = self._adapt(target, self._config.ack_policy)
            self._on_growth()
        route = self._map and self._map.find(cls)
        retry = route.retry if route and route.retry else self._config.retry
        # Another router may have an actor for each customer, and that is no name for a series.
        handler = target.path.rpartition("/")[2] if self._is_by_class else None
        labels = (handler, type_name(cls))
        return Destination(adapters[key], pool, route.key if route else None, retry, labels)

    def _adapt(self, target: Target, ack_policy: AckPolicy) -> Adapter:
        if not isinstance(target, ActorRef):
            require_target(target)
            if not hasattr(target, "offer"):
                return _ByTelling(target, self._nursery)
            return _AckOnAccept(target, None)
        if ack_policy is AckPolicy.ON_ENQUEUE:
            return _AckOnAccept(target, inbox_of(target))
        return _ToActor(target, inbox_of(target))
