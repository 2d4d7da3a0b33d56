"""An actor's task: run its function in a nursery, and decide what a failure means."""

import inspect
import logging
from collections.abc import Awaitable, Callable

import attrs
import trio

from .._util.errors import ConfigurationError, bare, describe
from .._util.logs import duration
from .cell import Cell, current_cell
from .events import ActorFailed, ActorRestarted, ActorStarted, ActorStopped
from .hands import current_hand
from .supervision import Directive, RestartBudget, Supervision

#: Calls the actor's function, with a context for this run's nursery.
Begin = Callable[[trio.Nursery], Awaitable[object]]

_DEFAULT_SUPERVISION = Supervision()


@attrs.frozen
class ActorCancelled:
    """For an observer."""

    path: str


async def supervise(cell: Cell, begin: Begin) -> None:
    """Run the actor until it stops, or raise the failure that it escalates."""
    reporter, path, parent = cell.reporter, cell.inbox.path, cell.parent
    cell.task = trio.lowlevel.current_task()
    current_cell.set(cell)
    current_hand.set(None)
    if parent is not None:
        reporter.emit(ActorStarted(path))
    try:
        await _run_with_restarts(cell, begin)
    except BaseException as error:
        if parent is not None and _failure_in(error) is not None:
            parent.child_escalated = True
        if parent is not None and _is_cancelled():
            reporter.cut_off.update(actors=1, waiting=cell.inbox.depth)
            reporter.observe(ActorCancelled(path))
        raise
    finally:
        cell.halt()
        cell.stopped.set()
        if parent is not None:
            reporter.emit(ActorStopped(path))
            del parent.children[cell.name]
            parent.continue_stopping()


async def _run_with_restarts(cell: Cell, begin: Begin) -> None:
    restarts: _Restarts | None = None  # most actors never need one
    while True:
        try:
            await _run_once(cell, begin)
            _settle_hands(cell, None)
            return
        except BaseException as raised:
            limited = _settle_hands(cell, raised)
            restarts = restarts or _Restarts(cell, _DEFAULT_SUPERVISION)
            wait = restarts.decide(raised, failures_limited=limited)
        if not await restarts.back_off(wait):
            return


async def _run_once(cell: Cell, begin: Begin) -> None:
    """Call the actor's function. Its children and background tasks share its nursery."""
    cell.child_escalated = cell.failed_itself = False
    async with trio.open_nursery() as nursery:
        cell.hands.nursery = nursery
        run = begin(nursery)
        if not inspect.isawaitable(run):
            raise ConfigurationError(f"the behavior of {cell.inbox.path} must be an `async def`")
        try:
            await run
        except Exception:
            cell.failed_itself = True  # whatever else went wrong, this failure is its own
            raise
        del run

        if (hand := current_hand.get()) is not None:
            hand.abandon()
        cell.returned = True
        cell.halt()
        while cell.children:
            await next(reversed(cell.children.values())).stopped.wait()
        nursery.cancel_scope.cancel()


async def restart_in_place(part: Callable[[], Awaitable[object]], default: Supervision) -> None:
    """Supervise `part` as if it were the whole actor, so that all around it outlives a restart.

    `default` applies if the actor was spawned with no supervision of its own.
    """
    cell = current_cell.get()
    assert cell is not None
    restarts = _Restarts(cell, default)
    while True:
        try:
            await part()
            return
        except BaseException as raised:
            wait = restarts.decide(raised, failures_limited=False)
        if not await restarts.back_off(wait):
            cell.halt()
            return


class _Restarts:
    def __init__(self, cell: Cell, default: Supervision) -> None:
        self._cell = cell
        self._rules = cell.supervision or default
        self._budget = RestartBudget(self._rules)

    def decide(self, raised: BaseException, *, failures_limited: bool) -> float | None:
        """The wait before a restart, or `None` to stop. To escalate, it raises `raised` again."""
        cell, path, error = self._cell, self._cell.inbox.path, _failure_in(raised)
        if error is None or cell.parent is None or error is cell.escalating:
            raise raised
        cell.reporter.emit(ActorFailed(path, error))
        cell.escalating = error
        # A cancelled actor cannot restart, so its failure goes up. One that no budget counts is
        # routine, and does not turn fatal by coinciding with the cancellation.
        cancelled, routine = _is_cancelled(), failures_limited or self._rules.max_restarts is None
        if not isinstance(error, Exception) or (cancelled and not routine):
            raise raised

        directive = Directive(self._rules.decide(error))
        wait: float | None = 0
        if directive is Directive.RESTART and not failures_limited:
            wait = self._budget.spend(trio.current_time())
        if directive is Directive.ESCALATE or wait is None:
            spent = " and has used up its restarts" if wait is None else ""
            error.add_note(f"The actor {path} failed{spent}.")
            raise raised

        cell.escalating = None
        over = cancelled or directive is Directive.STOP or cell.has_nothing_left
        if over or not failures_limited:  # a source that limits failures logs them itself
            sequel = "it stops" if over else f"it restarts in {duration(wait)}"
            cell.reporter.failure_log.log(
                logging.ERROR, "%s failed, and %s: %s", path, sequel, describe(error), error=error
            )
        return None if over else wait

    async def back_off(self, wait: float | None) -> bool:
        """Returns whether to run again."""
        cell = self._cell
        if wait is None:
            await trio.lowlevel.checkpoint_if_cancelled()
            return False
        try:
            with trio.CancelScope() as cell.backoff:
                await trio.sleep(wait)
        finally:
            cell.backoff = None
        if cell.has_nothing_left:
            return False
        cell.restarts += 1
        cell.reporter.count_restart(cell.inbox.path)
        cell.reporter.emit(ActorRestarted(cell.inbox.path, cell.restarts))
        return True


def _settle_hands(cell: Cell, raised: BaseException | None) -> bool:
    """Give each message still in hand its outcome. True if its source limits such failures."""
    innocent = cell.child_escalated and not cell.failed_itself
    error = None if raised is None or innocent else _failure_in(raised)
    if isinstance(error, KeyboardInterrupt):
        error = None
    limited = error is not None and any(hand.failures_limited for hand in cell.hands)
    if raised is not None and cell.parent is not None and _is_cancelled():
        cell.reporter.cut_off.update(in_hand=cell.hands.message_count)
    for hand in cell.hands:
        if raised is None:
            hand.abandon()
        else:
            hand.close(error)
    return limited


def _failure_in(raised: BaseException) -> BaseException | None:
    """What went wrong, apart from cancellation."""
    if isinstance(raised, BaseExceptionGroup):
        _, rest = raised.split(trio.Cancelled)
        return None if rest is None else bare(rest)
    return None if isinstance(raised, trio.Cancelled) else raised


def _is_cancelled() -> bool:
    return trio.current_effective_deadline() == -float("inf")
