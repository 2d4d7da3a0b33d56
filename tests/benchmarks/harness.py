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
    ours: str
    peer: str
    ratio: float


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

    print(f"\n{title} (median of {rounds})")
    print(f"  {'':44}{'a second':>10}{'CPU µs':>9}{'peak MiB':>10}")
    for name, figures in medians.items():
        cpu, rss = (f"{figures[k]:.1f}" if k in figures else "" for k in ("cpu_us", "rss_mib"))
        print(f"  {name:44}{figures['rate']:10,.0f}{cpu:>9}{rss:>10}")
    for goal in goals:
        ratio = medians[goal.ours]["rate"] / medians[goal.peer]["rate"]
        verdict = "reached" if ratio >= goal.ratio else "MISSED"
        print(f"  {goal.ours} / {goal.peer} = {ratio:.2f} (goal {goal.ratio:g}: {verdict})")
    sys.stdout.flush()
    return medians
