"""The state of one actor that outlives its restarts: its mailbox, its family, how it stops."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import trio

from .._util.checks import require_instance
from .._util.errors import ConfigurationError
from .batches import Gathering
from .context import Behavior
from .left_loops import abandon_dead_loops
from .loops import Loop
from .mailbox import Mailbox
from .pacer import Pacer
from .parcel import Parcel
from .ref import ActorRef
from .snapshots import ActorStatistics, ActorTree
from .supervision import Supervision
from .supervisor import supervise

if TYPE_CHECKING:
    from .system import ActorSystem

#: The actor that this task belongs to.
current_cell: ContextVar[Cell | None] = ContextVar("current_cell", default=None)

_DEFAULT_MAILBOX = Mailbox()
_DEFAULT_SUPERVISION = Supervision()


class Cell:
    """What an actor's ref, context, loops and supervisor share. Users never see it."""

    __slots__ = (
        "_spawned", "args", "backoff", "behavior", "child_escalated", "children",
        "failed_itself", "gathering", "halted", "loops", "mailbox", "name", "nursery", "pacer",
        "parent", "put_back", "receiver", "ref", "restarts", "returned", "room_callbacks", "sender",
        "slot_watchers", "slots", "stopped", "stopping", "supervision", "sweep_at", "system",
        "task",
    )  # fmt: skip

    def __init__(
        self,
        system: ActorSystem,
        parent: Cell | None,
        name: str,
        behavior: Behavior[Any],
        args: tuple[Any, ...] = (),
        mailbox: Mailbox | None = None,
        supervision: Supervision | None = None,
    ) -> None:
        self.system = system
        self.parent = parent
        self.name = name
        self.behavior = behavior
        self.args = args
        self.supervision: Supervision = supervision or getattr(
            behavior, "supervision", _DEFAULT_SUPERVISION
        )
        self.ref: ActorRef[Any] = ActorRef(self, f"{parent.ref.path if parent else ''}/{name}")
        self.pacer: Pacer = parent.pacer if parent else Pacer()
        self.task: trio.lowlevel.Task | None = None
        self.nursery: trio.Nursery | None = None  # of its latest run

        self.mailbox = mailbox or _DEFAULT_MAILBOX
        self.sender, self.receiver = trio.open_memory_channel[Any](self.mailbox.capacity)
        self.put_back: list[Any] = []  # read before the channel, from the end
        self.room_callbacks: list[Callable[[], None]] = []
        self.loops: dict[Loop, None] = {}
        self.slots = 0
        self.slot_watchers: tuple[Callable[[], None], ...] = ()
        self.gathering: Gathering | None = None
        self.sweep_at = 2

        # Not a dict, which takes quadratic time to empty from its end.
        self.children: OrderedDict[str, Cell] = OrderedDict()
        self._spawned = 0
        self.child_escalated = self.failed_itself = False
        self.restarts = 0
        self.backoff: trio.CancelScope | None = None

        self.stopping = False  # takes messages only from its descendants
        self.halted = False  # takes none
        self.returned = False  # its function has returned
        self.stopped = trio.Event()

    # Children

    def spawn(
        self,
        nursery: trio.Nursery,
        behavior: Behavior[Any],
        args: tuple[Any, ...],
        name: str | None,
        mailbox: Mailbox | None,
        supervision: Supervision | None,
    ) -> ActorRef[Any]:
        if not callable(behavior):
            hint = ", not the result of calling it" if inspect.iscoroutine(behavior) else ""
            raise TypeError(f"spawn takes an async function{hint}: spawn(behavior, *args)")
        require_instance("mailbox", mailbox or _DEFAULT_MAILBOX, Mailbox)
        require_instance("supervision", supervision or _DEFAULT_SUPERVISION, Supervision)
        if name is None:
            name = self._unused_name(getattr(behavior, "__name__", type(behavior).__name__))
        elif not name or "/" in name:
            raise ConfigurationError(f"an actor's name must not be empty or hold '/': {name!r}")
        elif name in self.children:
            raise ConfigurationError(f"{self.ref.path} already has a live actor named {name!r}")
        child = Cell(self.system, self, name, behavior, args, mailbox, supervision)
        nursery.start_soon(child.run, name=child.ref.path)
        self.children[name] = child
        return child.ref

    def _unused_name(self, stem: str) -> str:
        while True:
            self._spawned += 1
            if (name := f"{stem}-{self._spawned}") not in self.children:
                return name

    async def run(self) -> None:
        self.task = trio.lowlevel.current_task()
        current_cell.set(self)
        try:
            await supervise(self)
        finally:
            self.stopped.set()
            if self.parent is not None:
                del self.parent.children[self.name]
                self.parent.continue_stopping()

    # Loops

    def add_loop(self, loop: Loop) -> None:
        self.loops[loop] = None
        self.slots += loop.size
        watchers, self.slot_watchers = self.slot_watchers, ()
        for watcher in watchers:
            watcher()
        if len(self.loops) >= self.sweep_at:
            abandon_dead_loops(self)
            self.sweep_at = 2 * len(self.loops)

    def remove_loop(self, loop: Loop) -> None:
        del self.loops[loop]
        self.slots -= loop.size
        if not self.loops:
            self.sweep_at = 2
        self.continue_stopping()  # the other loops may have been waiting for this one

    def share_put_back(self) -> None:
        """A loop that already waits on the channel would not see what was put back."""
        while self.put_back and self.receiver.statistics().tasks_waiting_receive:
            self.sender.send_nowait(self.put_back.pop())

    def needs_current_task(self) -> bool:
        """Whether the mailbox is read only if the calling task goes on."""
        if current_cell.get() is not self:
            return False
        task = trio.lowlevel.current_task()
        return all(loop.task is task for loop in self.loops) if self.loops else task is self.task

    def announce_room(self) -> None:
        callbacks, self.room_callbacks = self.room_callbacks, []
        for callback in callbacks:
            callback()

    # Stopping: drain the mailbox, stop the children from last to first, end the loop.

    def stop(self) -> None:
        self.stopping = True
        if self.gathering is not None:
            self.gathering.wait.cancel()
        if self.backoff is not None and not self.depth:
            self.backoff.cancel()
        self.announce_room()
        self.continue_stopping()

    def halt(self) -> None:
        """Stop without draining."""
        self.stopping = self.halted = True
        while self.put_back:
            self.strand(self.put_back.pop())
        while self.depth:  # each receive also lets one waiting sender in
            self.strand(self.receiver.receive_nowait())
        self.stop()

    def accepts_late_message(self) -> bool:
        """While its children drain, a stopping actor still takes what they send to it."""
        sender = current_cell.get()
        while sender is not None and sender.parent is not self:
            sender = sender.parent
        return sender is not None and not self.halted and bool(self.children)

    def continue_stopping(self, about_to_wait: int = 0) -> None:
        """Take the next step, if the last is done. Called when a loop idles or a child ends."""
        if not self.stopping or not (self.returned or self._is_drained(about_to_wait)):
            return
        if self.children:
            next(reversed(self.children.values())).stop()
        else:
            self.halted = True
            self.sender.close()

    def _is_drained(self, about_to_wait: int) -> bool:
        if self.depth:
            return False
        idle = about_to_wait + self.receiver.statistics().tasks_waiting_receive
        if self.gathering is not None:
            idle += self.gathering.turn.statistics().tasks_waiting
        return idle > 0 and idle >= sum(not loop.left for loop in self.loops)

    # Messages that will not be handled

    def strand(self, item: object) -> None:
        if isinstance(item, Parcel):
            item.stranded(self.ref)
        self.bury(item)

    def bury(self, item: object) -> None:
        """Send to dead letters, unless the sender keeps the message."""
        if not isinstance(item, Parcel):
            self.system.dead_letters.offer(item)
        elif not item.kept:
            self.system.dead_letters.offer(item.message)

    # Snapshots

    @property
    def depth(self) -> int:
        return self.receiver.statistics().current_buffer_used + len(self.put_back)

    def statistics(self) -> ActorStatistics:
        if self.stopped.is_set():
            state = "stopped"
        elif self.backoff is not None:
            state = "restarting"
        else:
            state = "stopping" if self.stopping else "running"
        in_hand = sum(len(loop.hand) for loop in self.loops)
        return ActorStatistics(
            self.ref.path, state, self.depth, self.mailbox.capacity, in_hand, self.restarts
        )

    def tree(self) -> ActorTree:
        return ActorTree(self.statistics(), tuple(c.tree() for c in self.children.values()))
