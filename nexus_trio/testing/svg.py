"""A timeline as a picture: one lane for each actor, with time running to the right."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from itertools import chain, count, pairwise

from .._util.errors import printable
from .moments import Moment, Work

WIDTH, LEFT, RIGHT = 1280, 290, 1190
ROW, STRIP, DEPTH, BREAK, THIN, TYPE = 40, 28, 48, 56, 8, 20
INK, BLUE, AMBER, RED, PURPLE = "#111111", "#005a9c", "#f5a623", "#b22c00", "#7b3294"

# Outcomes differ in lightness and marks in shape, so nothing depends on telling hues apart.
_BARS = {
    "handled": f'fill="{BLUE}" stroke="white" stroke-width="2"',
    "unfinished": f'fill="#eeeeee" stroke="{INK}" stroke-width="2" stroke-dasharray="5 3"',
    "failed": f'fill="{AMBER}" stroke="{INK}" stroke-width="2"',
}
_MARKS = {
    "crashed": f'd="M-8-8 8 8M8-8-8 8" stroke="{RED}" stroke-width="5"',
    "restarted": 'd="M-8-10 10 0-8 10z" fill="#00694b"',
    "cancelled": f'd="M-8-8H8V8H-8z" fill="{INK}"',
    "fault": f'd="M0-11 10 0 0 11-10 0z" fill="{RED}"',
    "retried": f'd="M-8 0a8 8 0 0 0 16 0a8 8 0 0 0-16 0" fill="white" stroke="{INK}" '
    'stroke-width="3"',
    "parked": f'd="M-10-9H10L0 10z" fill="{INK}"',
}
_LINES = {
    "shutdown": f'stroke="{INK}" stroke-width="3" stroke-dasharray="9 6"',
    "deadline": f'stroke="{RED}" stroke-width="4"',
}
_ALIVE = 'stroke="#777777" stroke-width="4" stroke-linecap="round"'
_MAILBOX = f'fill="#dcc6e8" stroke="{PURPLE}" stroke-width="2"'
_CUT = 'fill="#bbbbbb" fill-opacity="0.45"'
_STEPS = [m * 10.0**e for e in range(-6, 1) for m in (1, 2, 5)]
_STEPS += [10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200]


Depths = dict[str, list[tuple[float, int]]]


def draw(title: str, moments: list[Moment], work: list[Work], depths: Depths) -> str:
    return _Picture(title, moments, work, depths).svg()


class _Axis:
    """Time to x. A few long stretches in which nothing changes are cut short."""

    def __init__(self, times: Iterable[float]) -> None:
        self.spans = _busy_spans(sorted({0.0, *times}))
        self.end = self.spans[-1][1]
        busy = sum(end - start for start, end in self.spans)
        self.scale = (RIGHT - LEFT - 2 * BREAK * (len(self.spans) - 1)) / (busy or 1)

    def x(self, time: float) -> float:
        x: float = LEFT
        for start, end in self.spans:
            if time <= end:
                return x + (time - start) * self.scale
            x += (end - start) * self.scale + 2 * BREAK
        return RIGHT

    def cuts(self) -> list[float]:
        return [self.x(end) + BREAK / 2 for _, end in self.spans[:-1]]

    def ticks(self) -> list[float]:
        """Multiples of the smallest round step that leaves room for their labels."""
        days = (m * 86400 * 10.0**e for e in count() for m in (1, 2, 5))
        step = next(s for s in chain(_STEPS, days) if s * self.scale >= 100 and self._has_room(s))
        return list(self._multiples(step))

    def _has_room(self, step: float) -> bool:
        return all(_width(_duration(t)) + 16 < step * self.scale for t in self._multiples(step))

    def _multiples(self, step: float) -> Iterator[float]:
        for start, end in self.spans:
            counts = range(math.ceil(start / step - 1e-9), math.floor(end / step + 1e-9) + 1)
            yield from [min(max(n * step, start), end) for n in counts] or [start]


def _busy_spans(times: list[float]) -> list[tuple[float, float]]:
    """Cut up to four gaps, if each is far longer than all that is left."""
    gaps = sorted(pairwise(times), key=lambda gap: gap[0] - gap[1])[:4]
    while gaps:
        rest = times[-1] - sum(end - start for start, end in gaps)
        if times[-1] * 1e-6 < rest < (gaps[-1][1] - gaps[-1][0]) / 5:
            break
        gaps.pop()
    edges = [0.0, *(time for gap in sorted(gaps) for time in gap), times[-1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _duration(seconds: float) -> str:
    if 0 < seconds < 0.1:
        return f"{seconds * 1000:.4g} ms"
    rest, words = round(seconds, 3), []
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        whole, rest = divmod(rest, size)
        words += [f"{whole:g} {unit}"] if whole else []
    return " ".join([*words, f"{round(rest, 3):g} s"] if rest or not words else words)


def _width(text: str, size: int = TYPE) -> float:
    """An estimate on the wide side, since the viewer chooses the font."""
    return size * sum(
        0.42 if c in " .,:;'!|()[]ijlft" else 1.05 if c in "mwMW@%" or c > "\u024f"
        else 0.65 if c.islower() or c.isdigit() else 0.84
        for c in text
    )  # fmt: skip


def _fit(text: str, room: float, size: int = TYPE) -> str:
    text = printable(text)
    if _width(text, size) <= room:
        return text
    text = text[: int(max(room, 0) / size / 0.4)]
    while text and _width(text + "…", size) > room:
        text = text[:-1]
    return text + "…" if len(text) > 3 else ""


def _short(label: str, room: float) -> str:
    """`Order(id=7)` gives way to `id=7`, then `7`: the values tell messages apart."""
    inner = label.partition("(")[2].removesuffix(")") if label.endswith(")") else label
    first = inner.split(", ")[0].rpartition("=")[2] if inner != label else label
    choices = map(printable, (label, inner, first))
    return next((c for c in choices if c and _width(c) <= room), "") or _fit(label, room)


def _rect(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:g}" width="{width:.1f}" height="{height:g}" {style}/>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:.1f} {y1:g}L{x2:.1f} {y2:g}" {style}/>'


def _mark(kind: str, x: float, y: float) -> str:
    return f'<path transform="translate({x:.1f} {y:g})" {_MARKS[kind]}/>'


class _Picture:
    def __init__(self, title: str, moments: list[Moment], work: list[Work], depths: Depths) -> None:
        self.title, self.moments, self.work, self.depths = title, moments, work, depths
        self.axis = _Axis(
            [moment.time for moment in moments]
            + [time for each in work for time in (each.start, each.end)]
            + [time for steps in depths.values() for time, _ in steps]
        )
        self.ground: list[str] = []
        self.shapes: list[str] = []
        self.words: list[str] = []
        self.shown: set[str] = set()
        self._taken: dict[float, list[tuple[float, float]]] = defaultdict(list)
        self.y = 64 if title else 16

    def svg(self) -> str:
        self._text(20, 44, _fit(self.title, WIDTH - 40, 30), size=30)
        moments: dict[str, list[Moment]] = defaultdict(list)
        for moment in self.moments:
            moments[moment.actor].append(moment)
        system = moments.pop("", [])
        lines = self._name_lines(system)
        top = self.y
        if any(moment.kind in _MARKS for moment in system):
            self._text(20, self.y + 26, "messages and faults")
            self._marks(system, self.y + 20)
            self.y += ROW
            self._name_faults([moment for moment in system if moment.kind == "fault"])
        # Task order is shuffled, so names decide among actors that start together.
        starts = {work.actor: 0.0 for work in self.work}
        starts |= {actor: own[0].time for actor, own in moments.items()}
        actors = sorted(starts, key=lambda actor: (starts[actor], actor))
        for number, (actor, name, level) in enumerate(_as_tree(actors)):
            start = self.y
            self._text(20 + 18 * level, start + 32, _fit(name, LEFT - 44 - 18 * level, 22), size=22)
            self._lane(actor, moments[actor])
            if number % 2 == 0:
                self.ground.append(_rect(0, start, WIDTH, self.y - start, 'fill="#f5f5f5"'))
        self.shapes += [_line(x, top - 6, x, self.y, _LINES[kind]) for x, kind in lines]
        self._time_axis(top)
        self._legend()
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{self.y}" '
            f'viewBox="0 0 {WIDTH} {self.y}" font-family="Helvetica, Arial, sans-serif">\n'
            f"<title>{escape(printable(self.title or 'Timeline'))}</title>\n"
            + _rect(0, 0, WIDTH, self.y, 'fill="white"')
        )
        return "\n".join([head, *self.ground, *self.shapes, *self.words, "</svg>\n"])

    def _text(self, x: float, y: float, text: str, fill: str = INK, size: int = TYPE) -> bool:
        """Write unless that would touch other text on this baseline."""
        end = x + _width(text, size)
        if not text or any(x < b + 6 and a < end + 6 for a, b in self._taken[y]):
            return False
        self._taken[y].append((x, end))
        place = f'x="{x:.1f}" y="{y:g}" font-size="{size}" fill="{fill}"'
        self.words.append(f"<text {place}>{escape(text, quote=False)}</text>")
        return True

    def _centred(self, x: float, y: float, text: str, fill: str = INK) -> bool:
        return self._text(min(x - _width(text) * 0.45, WIDTH - 4 - _width(text)), y, text, fill)

    def _name_lines(self, system: list[Moment]) -> list[tuple[float, str]]:
        lines = list(
            dict.fromkeys((self.axis.x(m.time), m.kind) for m in system if m.kind in _LINES)
        )
        self.y += 32 if lines else 0
        for x, kind in sorted(lines, key=lambda line: line[1]):
            self.shown.add(kind)
            self._centred(x, self.y - 12, kind, RED if kind == "deadline" else INK)
        return lines

    def _name_faults(self, faults: list[Moment]) -> None:
        """A few faults get a line of words each, from their mark on. Many would be a wall."""
        for fault in faults if len(faults) <= 5 else []:
            x, text = self.axis.x(fault.time), _fit(fault.text, RIGHT - LEFT)
            self._text(min(x - 6, WIDTH - 8 - _width(text)), self.y + 16, text, RED)
            self.y += 26

    def _lane(self, actor: str, moments: list[Moment]) -> None:
        rows: dict[int, list[Work]] = defaultdict(list)
        for work in self.work:
            if work.actor == actor:
                rows[work.row].append(work)
        self.y += 8
        for row in sorted(rows):
            self._row(rows[row])
        self._life(moments, self.y + STRIP // 2)
        self._marks(moments, self.y + STRIP // 2)
        self.y += STRIP if rows else ROW
        self._mailbox(self.depths.get(actor, []))

    def _row(self, works: list[Work]) -> None:
        """Work too short to see apart shares one thin bar, with a count and every outcome."""
        bars: list[tuple[float, float, list[Work]]] = []
        for work in sorted(works, key=lambda work: (work.start, work.end)):
            start, end = self.axis.x(work.start), self.axis.x(work.end)
            if bars and end - bars[-1][0] < THIN:
                bars[-1][2].append(work)
            else:
                start = max(start, bars[-1][1]) if bars and end > bars[-1][1] + THIN else start
                bars.append((start, max(end, start + THIN), [work]))
        nexts = [*(bar[0] for bar in bars[1:]), WIDTH]
        previous = 0.0
        for (start, end, group), following in zip(bars, nexts, strict=True):
            outcomes = [o for o in _BARS if any(work.outcome == o for work in group)]
            self.shown.update(outcomes)
            height = (ROW - 4) / len(outcomes)
            for n, outcome in enumerate(outcomes):
                bar = _rect(start, self.y + n * height, end - start, height, _BARS[outcome])
                self.shapes.append(bar)
            label = group[0].label if len(group) == 1 else f"\u00d7{len(group)}"
            if inside := _short(label, end - start - 12):
                self._text(
                    start + 6, self.y + 25, inside, "white" if "handled" in outcomes else INK
                )
            elif start > previous + THIN:  # beside a run of bars it would seem to name them all
                self._text(end + 5, self.y + 25, _short(label, following - end - 12))
            previous = end
        self.y += ROW

    def _life(self, moments: list[Moment], y: float) -> None:
        """The line breaks between a crash and the restart."""
        since = None
        for moment in [*moments, Moment(self.axis.end, "", "stopped")]:
            if moment.kind in ("started", "restarted") and since is None:
                since = moment.time
            elif moment.kind in ("crashed", "stopped") and since is not None:
                self.shapes.append(
                    _line(self.axis.x(since), y, self.axis.x(moment.time), y, _ALIVE)
                )
                self.shown.add("alive")
                since = None

    def _marks(self, moments: list[Moment], y: float) -> None:
        """Marks that would cover each other stand side by side, one of each kind."""
        groups: list[tuple[float, dict[str, None]]] = []
        for moment in moments:
            if moment.kind in _MARKS:
                x = self.axis.x(moment.time)
                if not groups or x >= groups[-1][0] + 22 * len(groups[-1][1]):
                    groups.append((x, {}))
                groups[-1][1][moment.kind] = None
        for x, kinds in groups:
            self.shown.update(kinds)
            self.shapes += [_mark(kind, x + 22 * n, y) for n, kind in enumerate(kinds)]

    def _mailbox(self, steps: list[tuple[float, int]]) -> None:
        if not (peak := max((depth for _, depth in steps), default=0)):
            return
        floor = self.y + DEPTH - 8
        path = "".join(
            f"H{self.axis.x(time):.1f}V{floor - depth / peak * (DEPTH - 12):.1f}"
            for time, depth in [*sorted(steps, key=lambda step: step[0]), (self.axis.end, 0)]
        )
        self.shapes.append(f'<path d="M{LEFT} {floor}{path}z" {_MAILBOX}/>')
        label = f"mailbox, peak {peak}"
        self._text(LEFT - 12 - _width(label), floor - 6, label, PURPLE)
        self.shown.add("mailbox depth")
        self.y += DEPTH

    def _time_axis(self, top: float) -> None:
        self.shapes.append(_line(LEFT, self.y, RIGHT, self.y, f'stroke="{INK}" stroke-width="2"'))
        for time in self.axis.ticks():
            if self._centred(x := self.axis.x(time), self.y + 30, _duration(time)):
                self.ground.append(_line(x, top, x, self.y + 8, 'stroke="#bbbbbb"'))
        for x in self.axis.cuts():
            self.shapes.append(_rect(x, top, BREAK, self.y + 8 - top, _CUT))
            self.shown.add("time cut short")
        self.y += 70

    def _legend(self) -> None:
        x = 20.0
        for name in [*_BARS, "alive", "mailbox depth", *_MARKS, *_LINES, "time cut short"]:
            if name not in self.shown:
                continue
            if x + 36 + _width(name) > WIDTH - 20:
                x, self.y = 20, self.y + 34
            if name in _MARKS:
                self.shapes.append(_mark(name, x + 16, self.y))
            elif name in _LINES:
                self.shapes.append(_line(x + 20, self.y - 12, x + 20, self.y + 12, _LINES[name]))
            elif name == "alive":
                self.shapes.append(_line(x, self.y, x + 26, self.y, _ALIVE))
            else:
                style = {**_BARS, "mailbox depth": _MAILBOX, "time cut short": _CUT}[name]
                self.shapes.append(_rect(x, self.y - 11, 28, 22, style))
            self._text(x + 36, self.y + 7, name)
            x += 54 + _width(name)
        self.y += 28


def _as_tree(actors: list[str]) -> Iterator[tuple[str, str, int]]:
    """Each actor with its name and level: children under their parent, in order of starting."""
    order = {actor: number for number, actor in enumerate(actors)}

    def lineage(actor: str) -> list[int]:
        parts = actor.split("/")
        paths = ("/".join(parts[: n + 1]) for n in range(len(parts)))
        return [order[path] for path in paths if path in order]

    for actor in sorted(actors, key=lineage):
        yield actor, actor.rpartition("/")[2], min(len(lineage(actor)) - 1, 6)
