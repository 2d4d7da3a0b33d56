"""Runs contenders in turn, each in a fresh process, and prints medians and ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / ".cache" / "benchmarks"
FIGURES = {
    "rate": "Messages a second",
    "cpu_us": "CPU µs each",
    "rss_mib": "Peak MiB",
    "median_ms": "Median ms",
    "p99_ms": "p99 ms",
    "kb_each": "kB each",
    "spawn_us": "Spawn µs each",
    "stop_us": "Stop µs each",
    "core_percent": "% of a core",
    "seconds": "Seconds",
    "first_tenth": "First tenth, a second",
    "last_tenth": "Last tenth, a second",
    "last_to_first": "Last / first",
    "commits": "Commits a second",
}


@attrs.frozen
class Trial:
    """One run of one contender, in a folder of its own."""

    folder: Path
    count: int

    def run(self, *command, **env):
        result = self.folder / "result.json"
        result.unlink(missing_ok=True)
        env = {"BENCH_COUNT": self.count, "BENCH_RESULT": result, "PYTHONPATH": ROOT, **env}
        done = subprocess.run(
            [str(part) for part in command],
            cwd=self.folder,
            env={**os.environ, **{name: str(value) for name, value in env.items()}},
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return json.loads(result.read_text()) if result.exists() else None

    def call(self, target, *args, **env):
        """Run `module:function(*args)` of this package in a new process."""
        module, function = target.split(":")
        code = f"from tests.benchmarks.{module} import {function}; {function}(*{args!r})"
        return self.run(sys.executable, "-c", code, **env)

    def nexus_trio(self, *args, **env):
        return self.run(sys.executable, "-m", "nexus_trio", *args, **env)


@attrs.frozen
class Contender:
    name: str
    count: int
    measure: object  # a function from a Trial to its figures


@attrs.frozen
class Goal:
    """`ours / peer` is at least `ratio`; for a figure other than the rate, at most."""

    ours: str
    peer: str
    ratio: float
    figure: str = "rate"

    def judge(self, medians):
        found = medians[self.ours][self.figure] / medians[self.peer][self.figure]
        if self.figure == "rate":
            return f"{self.ours} / {self.peer}", found, f"≥ {self.ratio:.3g}", found >= self.ratio
        name = f"{FIGURES[self.figure]}: {self.ours} / {self.peer}"
        return name, found, f"≤ {self.ratio:g}", found <= self.ratio


@attrs.frozen
class Ceiling:
    """One contender's figure is at most `limit`."""

    ours: str
    figure: str
    limit: float

    def judge(self, medians):
        found = medians[self.ours][self.figure]
        name = f"{FIGURES[self.figure]}: {self.ours}"
        return name, found, f"≤ {self.limit:g}", found <= self.limit


class Floor(Ceiling):
    """One contender's figure is at least `limit`."""

    def judge(self, medians):
        name, found, _, _ = super().judge(medians)
        return name, found, f"≥ {self.limit:g}", found >= self.limit


def compare(title, contenders, goals, rounds):
    """Rounds are interleaved, so that a slow minute of the machine hits everyone."""
    runs = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            with tempfile.TemporaryDirectory() as folder:
                runs[contender.name].append(contender.measure(Trial(Path(folder), contender.count)))
    medians = {
        name: {figure: statistics.median(run[figure] for run in its) for figure in its[0]}
        for name, its in runs.items()
    }
    result = {"title": title, "medians": medians, "goals": [goal.judge(medians) for goal in goals]}
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{title}.json").write_text(json.dumps(result))
    print(f"\n{title} (median of {rounds})\n\n{tables(result)}", flush=True)


def tables(result):
    """The figures and the goals, in Markdown that also reads well in a terminal."""
    medians = result["medians"]
    shown = [figure for figure in FIGURES if any(figure in each for each in medians.values())]
    figures = [["", *(FIGURES[figure] for figure in shown)]] + [
        [name, *(_number(each[figure]) if figure in each else "" for figure in shown)]
        for name, each in medians.items()
    ]
    goals = [["Goal", "Found", "Wanted", ""]] + [
        [name, _number(found), wanted, "reached" if reached else "**missed**"]
        for name, found, wanted, reached in result["goals"]
    ]
    return "\n".join(map(_table, [figures, goals] if len(goals) > 1 else [figures]))


def _number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _table(rows):
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
