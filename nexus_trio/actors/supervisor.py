"""An actor's task: run its function in a nursery, and decide what a failure means."""

from __future__ import annotations

import inspect
import logging
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import trio

from .._util.errors import ConfigurationError, bare, describe
from .context import ActorContext
from .events import ActorFailed, ActorRestarted, ActorStarted, ActorStopped
from .loops import current_loop
from .supervision import Directive, RestartBudget

if TYPE_CHECKING:
    from .cell import Cell


async def supervise(cell: Cell) -> None:
    """Run the actor until it stops, or raise the failure that it escalates.

    A behavior that keeps something across restarts has a method `lifetime(ref, system)`: an
    async context manager that is entered once, around all of its runs.
    """
    system, path = cell.system, cell.ref.path
    current_loop.set(None)
    lifetime = getattr(cell.behavior, "lifetime", None)
    announce = cell.parent is not None
    if announce:
        system.emit(ActorStarted(path))
    try:
        async with lifetime(cell.ref, system) if lifetime else nullcontext():
            await _run_with_restarts(cell)
    except BaseException as error:
        if cell.parent is not None and _failure_in(error) is not None:
            cell.parent.child_escalated = True
        if announce and _is_cancelled():
            system.count_cut_off(actors=1, waiting=cell.depth)
            if system.observer is not None:
                system.observer.cancelled(path)
        raise
    finally:
        cell.halt()
        if announce:
            system.emit(ActorStopped(path))


async def _run_with_restarts(cell: Cell) -> None:
    system, path = cell.system, cell.ref.path
    budget: RestartBudget | None = None
    while True:
        try:
            await _run_once(cell)
            _settle_hands(cell, None)
            return
        except BaseException as raised:
            retried = _settle_hands(cell, raised)
            error = _failure_in(raised)
            if error is None or cell.parent is None:
                raise
            system.emit(ActorFailed(path, error))
            # A cancelled actor cannot restart, so its failure goes up. One that no budget counts,
            # such as a broker's outage, does not turn fatal by coinciding with the cancellation.
            cancelled, routine = _is_cancelled(), retried or cell.supervision.max_restarts is None
            if not isinstance(error, Exception) or (cancelled and not routine):
                raise

            directive = Directive(cell.supervision.decide(error))
            wait: float | None = 0
            if directive is Directive.RESTART and not retried:
                budget = budget or RestartBudget(cell.supervision)
                wait = budget.spend(trio.current_time())
            if directive is Directive.ESCALATE or wait is None:
                spent = " and has used up its restarts" if wait is None else ""
                error.add_note(f"The actor {path} failed{spent}.")
                raise
            over = cancelled or directive is Directive.STOP or (cell.stopping and not cell.depth)
            if over or not retried:  # whoever retries the message logs the failure
                sequel = "it stops" if over else f"it restarts in {wait:.2g} s"
                system.failure_log.log(
                    logging.ERROR, "%s failed, and %s: %s", path, sequel, describe(error),
                    error=error,
                )  # fmt: skip
            if over:
                await trio.lowlevel.checkpoint_if_cancelled()
                return

        with trio.CancelScope() as cell.backoff:
            await trio.sleep(wait)
        cell.backoff = None
        if cell.stopping and not cell.depth:
            return
        cell.restarts += 1
        system.count_restart(path)
        system.emit(ActorRestarted(path, cell.restarts))


async def _run_once(cell: Cell) -> None:
    """Call the actor's function. Its children and background tasks share its nursery."""
    cell.child_escalated = cell.failed_itself = False
    async with trio.open_nursery() as nursery:
        cell.nursery = nursery
        run = cell.behavior(ActorContext[Any](cell, nursery), *cell.args)
        if not inspect.isawaitable(run):
            raise ConfigurationError(f"the behavior of {cell.ref.path} must be an `async def`")
        try:
            await run
        except Exception:
            cell.failed_itself = True  # whatever else went wrong, this failure is its own
            raise
        del run

        if (loop := current_loop.get()) is not None:
            loop.abandon()
        cell.returned = True
        cell.halt()
        while cell.children:
            await next(reversed(cell.children.values())).stopped.wait()
        nursery.cancel_scope.cancel()


def _settle_hands(cell: Cell, raised: BaseException | None) -> bool:
    """Give each message still in hand its outcome. True if a retry policy covers the failure."""
    innocent = cell.child_escalated and not cell.failed_itself
    error = None if raised is None or innocent else _failure_in(raised)
    if isinstance(error, KeyboardInterrupt):
        error = None
    retried = error is not None and any(loop.holds_retried() for loop in cell.loops)
    if raised is not None and cell.parent is not None and _is_cancelled():
        cell.system.count_cut_off(in_hand=sum(len(loop.hand) for loop in cell.loops))
    for loop in list(cell.loops):
        if raised is None:
            loop.abandon()
        else:
            loop.close(error)
    return retried


def _failure_in(raised: BaseException) -> BaseException | None:
    """What went wrong, apart from cancellation."""
    if isinstance(raised, BaseExceptionGroup):
        _, rest = raised.split(trio.Cancelled)
        return None if rest is None else bare(rest)
    return None if isinstance(raised, trio.Cancelled) else raised


def _is_cancelled() -> bool:
    return trio.current_effective_deadline() == -float("inf")
