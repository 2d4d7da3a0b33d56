"""Writes results between the markers of the benchmarks page, and draws its chart."""

import platform
import re
import sqlite3
import textwrap
from html import escape
from importlib.metadata import version
from pathlib import Path

import psutil

from . import tables
from .harness import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
CHARTED = ["Redis", "PostgreSQL", "SQLite", "Kafka", "RabbitMQ", "Local actors"]
_VARIANTS = ("awaiting", "concurrency", "metrics", "start-up", ", ask")
_PACKAGES = [
    "Trio", "Celery", "Dramatiq", "FastStream", "taskiq", "huey", "PgQueuer", "procrastinate",
    "Pykka",
]  # fmt: skip


def table(comparison, medians, rounds):
    text = (tables.grid if comparison.grid else tables.figures)(medians)
    source = "one round" if rounds == 1 else f"the median of {rounds} rounds"
    _replace(comparison.title, f"{text}\n*nexus-trio {version('nexus-trio')}, {source}.*")
    draw_chart()


def machine():
    """It speaks for every table, so it is written only by a run of them all."""
    cpuinfo = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    *packages, last = (f"{name} {version(name)}" for name in _PACKAGES)
    text = (
        f"The figures were measured on {psutil.cpu_count()} cores "
        f"({model[1] if model else platform.machine()}), which also ran the broker. The versions "
        f"were Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"{', '.join(packages)} and {last}."
    )
    _replace("Machine", textwrap.fill(text, 120))


def _block(title):
    return re.compile(rf"(?<=<!-- {re.escape(title)} -->\n).*?(?=<!-- / -->)", re.DOTALL)


def _replace(title, text):
    PAGE.write_text(_block(title).sub(lambda _: f"\n{text}\n\n", PAGE.read_text()))


def _rates(title):
    """They are read back from the page, so that the chart cannot disagree with it."""
    rows = re.findall(r"^\| (.+?) +\| ([\d,]+) ", _block(title).search(PAGE.read_text())[0], re.M)
    return {
        name: int(rate.replace(",", ""))
        for name, rate in rows
        if not any(variant in name for variant in _VARIANTS)
    }


def draw_chart():
    """Each broker has its own linear scale, from zero to its fastest contender."""
    parts = [_text(20, 32, "Messages a second, with a handler that does nothing", 20, "bold")]
    y = 50
    for title in CHARTED:
        rates = _rates(title)
        parts.append(_text(20, y := y + 28, title, 16, "bold"))
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += 24
            width = 460 * rate / max(rates.values())
            ours, bare = name.startswith("nexus-trio"), name.startswith("bare")
            colour = "#0072b2" if ours else "#cfd4da" if bare else "#6b7280"
            parts += [
                _text(36, y, name, 14, "bold" if ours else "normal"),
                f'<rect x="320" y="{y - 14}" width="{width:.1f}" height="18" fill="{colour}"/>',
                _text(328 + width, y, f"{rate:,}", 14, "normal"),
            ]
        y += 8
    size = f'width="880" height="{y + 16}"'
    PAGE.with_suffix(".svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 880 {y + 16}" '
        f'font-family="sans-serif">\n<rect {size} fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x, y, text, size, weight):
    return (
        f'<text x="{x:.0f}" y="{y}" font-size="{size}" font-weight="{weight}">{escape(text)}</text>'
    )
