"""A timeline as a picture: one lane for each actor, with time running to the right."""

import math
from collections.abc import Iterator
from html import escape

from ..actors.errors import printable
from .timeline import Timeline, Work

WIDTH, LEFT, RIGHT = 1280, 250, 40
ROW, DEPTH, GAP = 36, 40, 16
_COLOURS = {"handled": "#0b7a5b", "failed": "#c2410c", "unfinished": "#6b7280"}


def draw(timeline: Timeline, title: str) -> str:
    end = max((moment.time for moment in timeline.moments), default=0) or 1
    parts, y = [_text(20, 40, title, 28)], 70
    for actor in dict.fromkeys(moment.actor for moment in timeline.moments if moment.actor):
        work = [each for each in timeline.work if each.actor == actor]
        parts += [_text(20, y + 24, actor, 20), *(p for each in work for p in _bar(each, y, end))]
        y += ROW * (1 + max((each.row for each in work), default=0)) + GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
    )


def _bar(work: Work, top: float, end: float) -> Iterator[str]:
    scale = (WIDTH - LEFT - RIGHT) / end
    x, width = LEFT + work.start * scale, max(math.ceil((work.end - work.start) * scale), 3)
    y = top + work.row * ROW
    yield f'<rect x="{x:.1f}" y="{y}" width="{width}" height="32" fill="{_COLOURS[work.outcome]}"/>'


def _text(x: float, y: float, text: str, size: int) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}">{escape(printable(text))}</text>'
