"""Runs contenders in turn, each in a fresh process, and judges their medians."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs

ROOT = Path(__file__).parents[2]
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
    "proxy_percent": "Proxy, % of a core",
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

    @property
    def needs(self):
        return {self.ours, self.peer}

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

    @property
    def needs(self):
        return {self.ours}

    def judge(self, medians):
        found = medians[self.ours][self.figure]
        name = f"{FIGURES[self.figure]}: {self.ours}"
        return name, found, f"≤ {self.limit:g}", found <= self.limit


class Floor(Ceiling):
    """One contender's figure is at least `limit`."""

    def judge(self, medians):
        name, found, _, _ = super().judge(medians)
        return name, found, f"≥ {self.limit:g}", found >= self.limit


@attrs.frozen
class Comparison:
    """Contenders that are measured together, and make one table."""

    title: str
    contenders: list
    goals: list = attrs.Factory(list)
    #: For trials that last so long that each is already an average.
    once: bool = False
    #: The names read "row: column", and the page shows only the rates.
    grid: bool = False

    def measure(self, rounds, only=""):
        """Rounds are interleaved, so that a slow minute of the machine hits everyone."""
        chosen = [each for each in self.contenders if re.search(only, each.name)]
        runs = {contender.name: [] for contender in chosen}
        for _ in range(rounds):
            for contender in chosen:
                with tempfile.TemporaryDirectory() as folder:
                    trial = Trial(Path(folder), contender.count)
                    runs[contender.name].append(contender.measure(trial))
        return {
            name: {figure: statistics.median(run[figure] for run in its) for figure in its[0]}
            for name, its in runs.items()
        }

    def judge(self, medians):
        """For each goal that was measured: its name, what was found and wanted, and the verdict."""
        return [goal.judge(medians) for goal in self.goals if goal.needs <= medians.keys()]
