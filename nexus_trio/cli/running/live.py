"""The live line of `consume`. It is imported only on a terminal, as rich is slow to load."""

from collections import deque
from collections.abc import Iterator
from contextlib import aclosing

from rich.console import Console
from rich.text import Text
from trio_util import periodic

from ...lifecycle.memory import resident_memory
from ...lifecycle.thresholds import LifecycleThresholds
from ...messenger.receiver.group import ReceiverStatistics
from ...worker.handle import WorkerHandle
from ..terminal.screen import Screen

REFRESH_SECONDS = 0.25
RATE_SAMPLES = 20
BAR_CELLS = 8


async def keep_live_line(screen: Screen, handle: WorkerHandle, limits: LifecycleThresholds) -> None:
    """Draw the line until cancelled, and then remove it."""
    console = Console(file=screen.terminal)
    samples = deque([(0.0, 0)], maxlen=RATE_SAMPLES)
    try:
        async with aclosing(periodic(REFRESH_SECONDS)) as frames:
            async for uptime, _ in frames:
                counts = handle.statistics()
                then, before = samples[0]
                rate = (counts.processed - before) / max(uptime - then, REFRESH_SECONDS)
                samples.append((uptime, counts.processed))
                screen.show(_render(console, rate, counts, list(_gauges(limits, counts, uptime))))
    finally:
        screen.show("")


def _gauges(
    limits: LifecycleThresholds, counts: ReceiverStatistics, uptime: float
) -> Iterator[tuple[str, float]]:
    """For each limit that is set, its name and the share of it that is used."""
    if limits.message_limit:
        yield "limit", counts.processed / limits.message_limit
    if limits.memory_limit_bytes:
        yield "memory", resident_memory() / limits.memory_limit_bytes
    if limits.time_limit:
        yield "time", uptime / limits.time_limit
    if limits.failure_limit:
        yield "failures", counts.failed_attempts / limits.failure_limit


def _render(
    console: Console, rate: float, counts: ReceiverStatistics, gauges: list[tuple[str, float]]
) -> str:
    width = console.width - 1  # a line that wraps cannot be erased
    for cells, gap in [(BAR_CELLS, "  "), (0, "  "), (0, " ")]:  # the first layout that fits
        parts = [
            Text(f"{rate:,.{1 if rate < 10 else 0}f}/s", "bold"),
            Text(f"{counts.processed:,} processed"),
            Text(f"{counts.in_flight:,} in flight"),
            *(Text(trouble, "red") for trouble in _troubles(counts)),
            *(_gauge(name, share, cells) for name, share in gauges),
        ]
        line = Text(gap).join(parts)
        if line.cell_len <= width:
            break
    line.truncate(width, overflow="crop")
    with console.capture() as capture:
        console.print(line, end="", soft_wrap=True)
    return capture.get()


def _troubles(counts: ReceiverStatistics) -> Iterator[str]:
    """Counts of zero are left out, which leaves room for the gauges."""
    if attempts := counts.failed_attempts:
        yield f"{attempts:,} failed {'attempt' if attempts == 1 else 'attempts'}"
    if counts.parked:
        yield f"{counts.parked:,} parked"


def _gauge(name: str, share: float, cells: int) -> Text:
    full = round(min(share, 1) * cells)
    bar = Text.assemble(("━" * full, "cyan"), ("─" * (cells - full), "dim"), " " if cells else "")
    return Text.assemble(f"{name} ", bar, f"{int(share * 100)}%")
