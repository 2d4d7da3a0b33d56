"""The state of one actor that outlives its restarts: its mailbox, its family, and how it stops."""

from __future__ import annotations

from collections import OrderedDict
from contextvars import ContextVar

import trio

from .._util.errors import ConfigurationError
from .hands import Hands
from .inbox import Inbox
from .reporting import Reporter
from .snapshots import ActorStatistics, ActorTree
from .supervision import Supervision

#: The actor that this task belongs to.
current_cell: ContextVar[Cell | None] = ContextVar("current_cell", default=None)


class Cell:
    """What an actor's ref, context and supervisor share. Users never see it."""

    __slots__ = (
        "_spawned", "backoff", "child_escalated", "children", "escalating", "failed_itself",
        "halted", "hands", "inbox", "name", "parent", "reporter", "restarts", "returned",
        "stopped", "supervision", "task",
    )  # fmt: skip

    def __init__(
        self,
        parent: Cell | None,
        name: str,
        inbox: Inbox,
        reporter: Reporter,
        supervision: Supervision | None = None,
    ) -> None:
        self.parent = parent
        self.name = name
        self.inbox = inbox
        self.reporter = reporter
        self.hands = Hands(inbox, reporter.observer, self.continue_stopping)
        self.task: trio.lowlevel.Task | None = None
        # Not a dict, which takes quadratic time to empty from its end.
        self.children: OrderedDict[str, Cell] = OrderedDict()
        self._spawned = 0

        # The supervisor's
        self.supervision = supervision
        self.child_escalated = self.failed_itself = False
        self.escalating: BaseException | None = None
        self.restarts = 0
        self.backoff: trio.CancelScope | None = None

        self.halted = False  # it takes no message at all, not even from its descendants
        self.returned = False  # its function has returned
        self.stopped = trio.Event()

    # Stopping

    def stop(self) -> None:
        """Refuse new messages, and begin the steps of `continue_stopping`."""
        self.inbox.stop_accepting(unless=self._descendant_is_sending)
        if self.backoff is not None and not self.inbox.depth:
            self.backoff.cancel()  # there is nothing to restart for
        self.continue_stopping()

    def continue_stopping(self, about_to_wait: int = 0) -> None:
        """Take the next step, if the last is done. Called when a loop idles or a child ends."""
        if self.inbox.accepting:
            return
        # 1. Handle what is in the mailbox.
        if not self.returned and (self.inbox.depth or not self.hands.all_wait(about_to_wait)):
            return
        # 2. Stop the children, from the last to the first. Each calls back here as it ends.
        if self.children:
            next(reversed(self.children.values())).stop()
            return
        # 3. Close the channel. That ends each `async for`, and so the actor's function returns.
        self.halted = True
        self.inbox.sender.close()

    def halt(self) -> None:
        """Stop without handling what is in the mailbox."""
        self.halted = True
        self.inbox.stop_accepting(unless=self._descendant_is_sending)
        for item in self.inbox.take_all():
            self.inbox.turn_away(item)
        self.stop()

    def _descendant_is_sending(self) -> bool:
        """While its children stop, an actor still takes what they send to it."""
        sender = current_cell.get()
        while sender is not None and sender.parent is not self:
            sender = sender.parent
        return sender is not None and not self.halted and bool(self.children)

    # The rest

    @property
    def has_nothing_left(self) -> bool:
        return not self.inbox.accepting and not self.inbox.depth

    def name_child(self, name: str | None, stem: str) -> str:
        """`name`, checked; or a new one made from `stem`."""
        if name is None:
            while name is None or name in self.children:
                self._spawned += 1
                name = f"{stem}-{self._spawned}"
        elif not name or "/" in name:
            raise ConfigurationError(f"an actor's name must not be empty or hold '/': {name!r}")
        elif name in self.children:
            raise ConfigurationError(f"{self.inbox.path} already has a live actor named {name!r}")
        return name

    def needs_current_task(self) -> bool:
        """Whether the mailbox is read only if the calling task goes on."""
        if current_cell.get() is not self:
            return False
        task = trio.lowlevel.current_task()
        return all(hand.task is task for hand in self.hands) if self.hands else task is self.task

    def statistics(self) -> ActorStatistics:
        inbox = self.inbox
        if self.stopped.is_set():
            state = "stopped"
        elif self.backoff is not None:
            state = "restarting"
        else:
            state = "running" if inbox.accepting else "stopping"
        in_hand = self.hands.message_count
        return ActorStatistics(
            inbox.path, state, inbox.depth, inbox.settings.capacity, in_hand, self.restarts
        )

    def tree(self) -> ActorTree:
        return ActorTree(self.statistics(), tuple(c.tree() for c in self.children.values()))
