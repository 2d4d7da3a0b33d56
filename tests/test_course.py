"""The course's pages match its files, and its exercises can be failed and solved."""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from examples.course.build import LESSONS, PAGES, build, excerpt

ROOT = Path(__file__).parents[1]
NAMES = re.findall(r"\]\((\w+)\.md\)", (PAGES / "index.md").read_text())
each_lesson = pytest.mark.parametrize("lesson", NAMES)


def the_test_in(file):
    (test,) = (v for k, v in runpy.run_path(str(file)).items() if k.startswith("test_"))
    return test


def test_the_index_lists_every_lesson():
    assert len(NAMES) == 6
    assert {page.stem for page in PAGES.iterdir()} == {"index", *NAMES}
    assert {file.stem for file in LESSONS.glob("*.py")} == {"build", *NAMES}


@each_lesson
def test_the_page_and_its_picture_are_up_to_date(lesson):
    files = build(PAGES / f"{lesson}.md")
    assert {path.name for path in files} == {f"{lesson}.md", f"{lesson}.svg"}
    for path, text in files.items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: nox -s course"


@each_lesson
def test_the_places_in_the_source_exist(lesson):
    page = (PAGES / f"{lesson}.md").read_text()
    places = re.findall(r"^\| `(nexus_trio/\S+)` \| `(\w+)` \|", page, re.MULTILINE)
    assert places
    for file, function in places:
        nodes = ast.walk(ast.parse((ROOT / file).read_text()))
        kinds = ast.FunctionDef | ast.AsyncFunctionDef
        assert function in {node.name for node in nodes if isinstance(node, kinds)}, file


@each_lesson
def test_the_exercise_fails_and_its_solution_passes_the_same_test(lesson):
    start, solved = (LESSONS / part / f"test_{lesson}.py" for part in ("exercises", "solutions"))
    test = the_test_in(start)
    assert excerpt(start, [test.__name__]) == excerpt(solved, [test.__name__])
    with pytest.raises(AssertionError):
        test()
    the_test_in(solved)()


def test_an_exercise_runs_with_pytest_alone():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "examples/course/exercises/test_nursery.py"],
        cwd=ROOT, env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True, text=True, timeout=100,
    )  # fmt: skip
    assert (done.returncode, "1 failed" in done.stdout) == (1, True), done.stdout + done.stderr
