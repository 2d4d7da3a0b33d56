"""Writes the latest results into the benchmarks page, and draws its chart."""

import json
import re
from html import escape

from .harness import RESULTS, ROOT, tables

PAGE = ROOT / "docs" / "benchmarks.md"
CHARTED = ["Local actors", "SQLite", "PostgreSQL", "Redis", "Kafka", "RabbitMQ"]
_VARIANTS = ("awaiting", "concurrency", "metrics", "start-up", ", ask")


def publish():
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}

    def block(match):
        return (
            f"{match[1]}{tables(results[match[2]])}{match[3]}" if match[2] in results else match[0]
        )

    pattern = r"(<!-- ([^/>]+?) -->\n\n).*?(\n<!-- / -->)"
    PAGE.write_text(re.sub(pattern, block, PAGE.read_text(), flags=re.DOTALL))
    PAGE.with_suffix(".svg").write_text(chart([results[title] for title in CHARTED]))


def chart(results):
    """Each broker has its own linear scale, from zero to its fastest contender."""
    parts, y = (
        [_text(20, 32, "Messages a second, with a handler that does nothing", 20, "bold")],
        50,
    )
    for result in results:
        rates = {
            name: figures["rate"]
            for name, figures in result["medians"].items()
            if not any(variant in name for variant in _VARIANTS)
        }
        parts.append(_text(20, y := y + 28, result["title"], 16, "bold"))
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += 24
            width = 460 * rate / max(rates.values())
            ours, bare = name.startswith("nexus-trio"), name.startswith("bare")
            colour = "#0072b2" if ours else "#cfd4da" if bare else "#6b7280"
            parts += [
                _text(36, y, name, 14, "bold" if ours else "normal"),
                f'<rect x="320" y="{y - 14}" width="{width:.1f}" height="18" fill="{colour}"/>',
                _text(328 + width, y, f"{float(f'{rate:.3g}'):,.0f}", 14, "normal"),
            ]
        y += 8
    size = f'width="880" height="{y + 16}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 880 {y + 16}" '
        f'font-family="sans-serif">\n<rect {size} fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x, y, text, size, weight):
    return (
        f'<text x="{x:.0f}" y="{y}" font-size="{size}" font-weight="{weight}">{escape(text)}</text>'
    )
