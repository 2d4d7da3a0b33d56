"""Users' programs type-check against the public API."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_typed_programs_pass_strict_mypy():
    programs = sorted(ROOT.glob("tests/*/typed_usage.py"))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--explicit-package-bases"]
    done = subprocess.run([*command, *programs], cwd=ROOT, capture_output=True, text=True)
    assert f"no issues found in {len(programs)} source files" in done.stdout, done.stdout
