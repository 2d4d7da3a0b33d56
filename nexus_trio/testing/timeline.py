"""What each actor did when."""

from os import PathLike
from pathlib import Path

import attrs

from .._util.errors import printable
from .moments import Moment, Work
from .svg import draw


@attrs.define
class Timeline:
    """`str()` gives it as text. Times are seconds from the start of the recording."""

    moments: list[Moment] = attrs.field(factory=list)
    work: list[Work] = attrs.field(factory=list)
    #: For each actor, the depth of its mailbox from each time on.
    depths: dict[str, list[tuple[float, int]]] = attrs.field(factory=dict)

    def __str__(self) -> str:
        return self.text()

    def include(self, other: "Timeline", offset: float) -> None:
        """Add a timeline that began `offset` seconds into this one."""
        moments, work = other.moments, other.work
        if offset:
            moments = [attrs.evolve(m, time=m.time + offset) for m in moments]
            work = [attrs.evolve(w, start=w.start + offset, end=w.end + offset) for w in work]
        self.moments = sorted(self.moments + moments, key=lambda moment: moment.time)
        self.work += work
        for actor, steps in other.depths.items():
            self.depths.setdefault(actor, []).extend((at + offset, depth) for at, depth in steps)

    def text(self, last: int | None = None) -> str:
        """One line for each moment, or for the `last` so many."""
        shown = self.moments[-last:] if last else self.moments
        width = max((len(moment.actor) for moment in shown), default=0)
        lines = [f"{m.time:9.3f} s  {m.actor:{width}}  {m}" for m in shown]
        if earlier := len(self.moments) - len(shown):
            lines.insert(0, f"({earlier} earlier moments)")
        return "\n".join(map(printable, lines))

    def svg(self, title: str = "") -> str:
        return draw(title, self.moments, self.work, self.depths)

    def save(self, path: str | PathLike[str], title: str = "") -> None:
        """Write it as an SVG picture."""
        Path(path).write_text(self.svg(title), encoding="utf-8")
