"""One seed, one history."""

import gc
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import trio
import trio.testing

from .._bridge.turns import turns
from .._util.backoff import chance
from .._util.errors import ConfigurationError
from .deadlock import failing_on_deadlock
from .recorder import recording

T = TypeVar("T")

_MOMENTS_SHOWN = 200


def run(main: Callable[[], Awaitable[T]], *, seed: int = 0) -> T:
    """`trio.run(main)` in virtual time, with task order, jitter, faults and `random` seeded.

    A failure carries the seed and the timeline in a note. A deadlock raises `DeadlockError`.
    """

    async def seeded() -> T:
        chance.set(random.Random(f"chance {seed}"))
        turns.set((trio.Lock(), trio.testing.wait_all_tasks_blocked))
        with recording() as recorder:
            try:
                with failing_on_deadlock(recorder):
                    return await main()
            except BaseException as error:
                error.add_note(
                    f"This is seed {seed}. Replay it with run({_name_of(main)}, seed={seed}).\n"
                    + recorder.timeline.text(last=_MOMENTS_SHOWN)
                )
                raise

    with _seeded_globals(seed):
        return trio.run(seeded, clock=trio.testing.MockClock(autojump_threshold=0))


def simulate(main: Callable[[], Awaitable[object]], *, seeds: Iterable[int] = range(100)) -> None:
    """`run` for each seed, up to the first that fails."""
    count = 0
    for seed in seeds:
        run(main, seed=seed)
        count += 1
    if not count:
        raise ConfigurationError("there are no seeds, so nothing was simulated")


def _name_of(main: object) -> str:
    return str(getattr(main, "__name__", "main"))


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Trio shuffles each batch of tasks. The two switches for that are private, and only here."""
    scheduler: Any = trio._core._run
    before = scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING, random.getstate()
    scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = random.Random(seed), True
    random.seed(f"random {seed}")
    # A run's objects are nearly all alive until it ends, so looking for garbage sooner is waste.
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and 20_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before[:2]
        random.setstate(before[2])
