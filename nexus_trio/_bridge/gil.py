"""Keeping other threads alive beside a busy event loop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio


class Nap(trio.abc.Instrument):
    """Sleeps for a moment in every 5 ms that the loop is busy, and more often during a call.

    Python makes a thread give up the GIL only when another has waited 5 ms without a release.
    A busy loop releases it for an instant at each poll, which restarts that wait but is too
    short for the other thread to wake. Without the nap, heartbeats and lease renewals stall.
    """

    def __init__(self) -> None:
        self.users = 0
        self.busy_since: float | None = None
        #: Until then a call to a broker is likely under way, and needs the GIL at each step.
        self.eager_until = -math.inf

    def before_io_wait(self, timeout: float) -> None:
        now = time.perf_counter()
        if timeout > 0:
            self.busy_since = None
        elif self.busy_since is None:
            self.busy_since = now
        elif now - self.busy_since > (0.0015 if now < self.eager_until else 0.005):
            time.sleep(50e-6)
            self.busy_since = time.perf_counter()


_nap = trio.lowlevel.RunVar[Nap | None]("nap", default=None)


def hand_over_the_gil() -> None:
    """Another thread has been given a call for the broker: let it begin at the next poll.

    The broker then works on that call while the handlers run, and not only after them.
    """
    if (nap := _nap.get()) is not None:
        nap.busy_since, nap.eager_until = -math.inf, time.perf_counter() + 0.01


def give_a_head_start() -> None:
    """Pause for as long as another thread needs to reach code that runs without the GIL."""
    time.sleep(250e-6)


@contextmanager
def share_the_gil() -> Iterator[None]:
    """Within the block, other threads get their turn however busy Trio is. Costs about 2%."""
    nap = _nap.get() or Nap()
    _nap.set(nap)
    nap.users += 1
    trio.lowlevel.add_instrument(nap)
    try:
        yield
    finally:
        nap.users -= 1
        if not nap.users:
            trio.lowlevel.remove_instrument(nap)
