"""The two places from which actors are spawned: the system, and the context of another actor."""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, Concatenate, Generic, TypeAlias, TypeVar

import attrs
import trio
from opentelemetry import metrics, trace

from .._util.checks import require, require_instance
from .._util.nurseries import open_plain_nursery
from .cell import Cell
from .dead_letters import DeadLetters
from .events import EventListener
from .hands import Hand, current_hand
from .inbox import Inbox, Tracked
from .loops import BatchLoop, MessageLoop
from .mailbox import Mailbox
from .pacer import Pacer
from .ref import ActorRef, inbox_of
from .reporting import Reporter
from .shutdown import Shutdown
from .snapshots import ActorTree
from .supervision import Supervision
from .supervisor import Begin, supervise

M = TypeVar("M")
N = TypeVar("N")

_DEFAULT_MAILBOX = Mailbox()


class ActorContext(Generic[M]):
    """What an actor's function is given. `async for message in ctx` reads its mailbox.

    A message is handled when the loop comes round for the next one. It has failed if the
    function raises, or if the loop is left or cancelled with the message in hand. Several tasks
    may each run a loop, to handle messages side by side.
    """

    __slots__ = ("_cell", "nursery", "self", "system")

    def __init__(
        self, cell: Cell, ref: ActorRef[M], system: ActorSystem, nursery: trio.Nursery
    ) -> None:
        self._cell = cell
        self.self = ref
        self.system = system
        #: For background tasks. They are cancelled when this run of the actor ends.
        self.nursery = nursery

    def __aiter__(self) -> AsyncIterator[M]:
        return MessageLoop(self._cell.hands, 1)

    def batches(self, max_size: int, max_wait: float) -> AsyncIterator[list[M]]:
        """Read lists of up to `max_size` messages, waiting `max_wait` seconds after the first.

        A list is handled or fails as a whole. Once the actor or the system is stopping, it does
        not wait. If the wait is cancelled, the messages gathered so far are not lost.
        """
        require("max_size", max_size, at_least=1, whole=True)
        require("max_wait", max_wait)
        return BatchLoop(self._cell.hands, max_size, max_wait, self.system._shutdown)

    def spawn(
        self,
        behavior: Behavior[N],
        *args: Any,
        name: str | None = None,
        mailbox: Mailbox | None = None,
        supervision: Supervision | None = None,
    ) -> ActorRef[N]:
        """Start `behavior(ctx, *args)` as a child, which ends with this run of the actor."""
        if not callable(behavior):
            hint = ", not the result of calling it" if inspect.iscoroutine(behavior) else ""
            raise TypeError(f"spawn takes an async function{hint}: spawn(behavior, *args)")
        require_instance("mailbox", mailbox := mailbox or _DEFAULT_MAILBOX, Mailbox)
        if supervision is not None:
            require_instance("supervision", supervision, Supervision)
        parent, system = self._cell, self.system
        name = parent.name_child(name, getattr(behavior, "__name__", type(behavior).__name__))
        path = f"{parent.inbox.path}/{name}"
        inbox = Inbox(path, mailbox, system.dead_letters, parent.inbox.pacer, behavior)
        child = Cell(parent, name, inbox, system.reporter, supervision)
        ref: ActorRef[N] = ActorRef(child)
        self.nursery.start_soon(supervise, child, system._caller(ref, behavior, args), name=path)
        parent.children[name] = child
        return ref

    def reply(self, value: object) -> None:
        """Answer the `ask` in hand. If nobody asked, the value goes to dead letters."""
        for item in self._hand("reply()").items:
            if not (isinstance(item, Tracked) and item.source.reply(item, value)):
                self.system.dead_letters.offer(value)

    async def forward(self, ref: ActorRef[M]) -> None:
        """Pass the message in hand on, with its ack and its reply address.

        If this is cancelled, the message is still in hand.
        """
        hand = self._hand("forward()")
        if not isinstance(ref, ActorRef):
            raise TypeError(
                f"only an actor can take over a message's outcome, and {ref!r} is none; "
                "use `await target.tell(message)`"
            )
        while hand.items:
            # Let go first: the other actor may be done with it before this task runs again.
            item: Any = hand.items.pop(0)
            try:
                if not isinstance(item, Tracked) or item.source.forwarded(item, inbox_of(ref)):
                    await ref.tell(item)
            except BaseException:
                hand.items.insert(0, item)
                raise

    def fail(self, error: BaseException) -> None:
        """Fail the message in hand, and carry on without a restart."""
        self._hand("fail()").give_up(error)

    def release(self) -> None:
        """Give the message in hand up as unfinished: a queued one comes again, no attempt used."""
        self._hand("release()").give_up(None)

    def stop(self) -> None:
        """End the loop after this message. What is left in the mailbox is not handled."""
        self._cell.halt()

    def _hand(self, what: str) -> Hand:
        hand, hands = current_hand.get(), self._cell.hands
        if hand not in hands and len(hands) == 1:  # called from a task older than the loop
            (hand,) = hands
        if hand is None or hand not in hands or not hand.items:
            raise RuntimeError(
                f"ctx.{what} needs a message in hand: use it inside `async for message in ctx`, "
                "before the message is forwarded or failed"
            )
        return hand


#: An actor's function: `async def behavior(ctx: ActorContext[M], *args) -> None`.
Behavior: TypeAlias = Callable[Concatenate[ActorContext[M], ...], Awaitable[object]]


class ActorSystem:
    """A tree of actors. Get one from `open_actor_system`."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.dead_letters = DeadLetters()
        self._shutdown = Shutdown()
        inbox = Inbox("/user", _DEFAULT_MAILBOX, self.dead_letters, Pacer(), self)
        self._root = Cell(None, "user", inbox, reporter)
        self._guardian: ActorContext[Any] | None = None
        self._stopped = trio.Event()
        reporter.observe(SystemOpened(self))

    def spawn(
        self,
        behavior: Behavior[M],
        *args: Any,
        name: str | None = None,
        mailbox: Mailbox | None = None,
        supervision: Supervision | None = None,
    ) -> ActorRef[M]:
        """Start `behavior(ctx, *args)` as an actor under `/user`."""
        if self._guardian is None or self._root.halted:
            raise RuntimeError(f"the actor system has stopped ({self.shutdown_reason})")
        return self._guardian.spawn(
            behavior, *args, name=name, mailbox=mailbox, supervision=supervision
        )

    def shutdown(self, timeout: float = 10, *, reason: str = "shutdown requested") -> None:
        """Begin to stop, and cancel what still runs in `timeout` seconds.

        A second call can only bring the deadline closer.
        """
        require("timeout", timeout)
        first, deadline = self.shutdown_reason is None, trio.current_time() + timeout
        if self.has_stopped or not (first or deadline < self.deadline):
            return
        self._shutdown.scope.deadline = deadline
        if first:
            self._shutdown.reason = reason
        self.reporter.observe(DeadlineSet(self))
        if first:
            self._shutdown.announce()  # sources stop, and take back what has not started
            self._root.stop()  # actors drain, from the last spawned to the first

    async def wait_stopped(self) -> None:
        """Wait until a shutdown has run to its end."""
        await self._stopped.wait()

    def on_shutdown(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, call `callback` as a shutdown begins, or now if one has."""
        return self._shutdown.watch(callback)

    @property
    def shutdown_reason(self) -> str | None:
        """Why the shutdown began, or `None` before it has."""
        return self._shutdown.reason

    @property
    def deadline(self) -> float:
        """When a shutdown cancels what still runs, on Trio's clock."""
        return self._shutdown.scope.deadline

    @property
    def has_stopped(self) -> bool:
        return self._stopped.is_set()

    def tree(self) -> ActorTree:
        """A snapshot of all live actors. Print it to see their mailboxes and restarts."""
        return self._root.tree()

    def mailbox_depths(self) -> Iterator[tuple[str, int]]:
        cells = list(self._root.children.values())
        for cell in cells:
            cells += cell.children.values()
            yield cell.inbox.path, cell.inbox.depth

    def _caller(self, ref: ActorRef[M], behavior: Behavior[M], args: tuple[Any, ...]) -> Begin:
        return lambda nursery: behavior(ActorContext(ref._cell, ref, self, nursery), *args)

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        shutdown, root = self._shutdown, ActorRef[Any](self._root)
        try:
            with shutdown.scope:
                await supervise(self._root, self._caller(root, self._guard, (task_status,)))
        finally:
            shutdown.reason = shutdown.reason or "an error or a cancellation"
            self.reporter.finish(past_deadline=shutdown.scope.cancel_called)
            self._stopped.set()

    async def _guard(self, ctx: ActorContext[Any], task_status: trio.TaskStatus[None]) -> None:
        """The behavior of `/user`: it only has children, and stops them as any parent does."""
        self._guardian = ctx
        task_status.started()
        async for _ in ctx:
            pass


@attrs.frozen
class SystemOpened:
    """For an observer."""

    system: ActorSystem


@attrs.frozen
class DeadlineSet:
    """For an observer: a shutdown began, or its deadline came closer."""

    system: ActorSystem


@asynccontextmanager
async def open_actor_system(
    events: EventListener | None = None,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> AsyncIterator[ActorSystem]:
    """Run an actor system for the length of the block.

    Leaving the block drains and stops the actors, with no deadline unless `shutdown` has set
    one. An error in the block, or cancelling it, cancels them. A failure that an actor escalates
    to the top is raised here: bare if it is the only one, else in an `ExceptionGroup`.
    """
    system = ActorSystem(Reporter(events, tracer_provider, meter_provider))
    async with open_plain_nursery() as nursery:
        await nursery.start(system._run)
        yield system
        system.shutdown(math.inf, reason="the block was left")
