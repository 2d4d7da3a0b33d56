"""Results in Markdown that also reads well in a terminal."""

from .harness import FIGURES


def figures(medians):
    shown = [figure for figure in FIGURES if any(figure in each for each in medians.values())]
    rows = [
        [name, *(number(each[figure]) if figure in each else "" for figure in shown)]
        for name, each in medians.items()
    ]
    return _table(["", *(FIGURES[figure] for figure in shown)], rows)


def grid(medians):
    """The rates of contenders whose names read "row: column"."""
    cells = {tuple(name.split(": ")): number(each["rate"]) for name, each in medians.items()}
    rows, columns = (dict.fromkeys(names) for names in zip(*cells, strict=True))
    return _table(
        [FIGURES["rate"], *columns],
        [[row, *(cells.get((row, column), "") for column in columns)] for row in rows],
    )


def goals(verdicts):
    rows = [
        [name, number(found), wanted, "reached" if reached else "**missed**"]
        for name, found, wanted, reached in verdicts
    ]
    return _table(["Goal", "Found", "Wanted", ""], rows)


def number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _table(heads, rows):
    widths = [max(3, *map(len, column)) for column in zip(heads, *rows, strict=True)]
    rows = [heads, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
