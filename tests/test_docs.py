"""Runs every example in the README and the docs, page by page, in an empty folder.

- ```python title="x.py" is saved under that name; so is a block in any other language with a title.
- ```python is run as a program. A ```text block right after it is its output.
- In ```console, lines that start with `$ ` are run, and the others are their output.
- In output, `...` stands for anything.
- A page that names a broker's usual address gets the tests' own server in its place.
- A block after `<!-- excerpt ... -->` is part of a lesson's file, and test_course.py checks it.
- ```sh installs something, or tests the project itself, which is what CI does.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nexus_trio
from nexus_trio.messenger.receiver.rules import stages
from tests.support.brokers import Postgresql

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SERVERS = {
    "localhost:9092": "kafka",
    "localhost:5432": "postgresql",
    "localhost:6379": "redis_server",
    "localhost:5672": "rabbitmq",
}
FENCE = re.compile(r"^```(\w*)(?: title=\"(.+?)\")?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXCERPT = re.compile(r"^<!-- excerpt .*?^```$", re.MULTILINE | re.DOTALL)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"}
    if "trio_mode" not in command[-1]:  # any other test must run with pytest alone
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(
        command,
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def assert_shows(output, expected):
    """Each expected line comes, in order. Lines that a page leaves out may come between."""
    lines = iter(output.splitlines())
    for line in expected.splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        if line.strip() != "...":
            assert any(re.fullmatch(pattern, x.strip()) for x in lines), f"{line!r} in:\n{output}"


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=name)
def test_the_examples_run_as_shown(page, tmp_path, request):
    run_examples(EXCERPT.sub("", page.read_text()), tmp_path, request)


def test_the_quickstart_runs_on_postgresql_with_only_its_dsn_changed(postgresql, tmp_path, request):
    broker, text = Postgresql(postgresql), (ROOT / "docs/quickstart.md").read_text()
    run_examples(text.replace("sqlite:///orders.db", broker.dsn), tmp_path, request)
    assert broker.sql("SELECT is_called FROM nexus_ids") == [(True,)]


def run_examples(text, tmp_path, request):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for usual, fixture in SERVERS.items():
        if usual in text:
            address = request.getfixturevalue(fixture).address
            text = text.replace(usual, address)
            for example in (tmp_path / "examples").rglob("*.py"):
                example.write_text(example.read_text().replace(usual, address))

    output = None
    for language, title, code in FENCE.findall(text):
        previous, output = output, None
        if title:
            (tmp_path / title).write_text(code)
        elif language == "python":
            (tmp_path / "example.py").write_text(code)
            output = run([sys.executable, "-W", "error", "example.py"], tmp_path)
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
                assert_shows(run(["bash", "-c", command], tmp_path), expected)
        elif language == "text" and previous is not None:
            assert_shows(previous, code)
        else:
            assert language in ("text", "sh"), f"nothing runs this {language} block:\n{code}"


def test_the_readmes_first_line_runs_once_installed(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    line = re.search(r"pip install -q \. && (.*)", (ROOT / "README.md").read_text())[1]
    output = run(["bash", "-c", line], tmp_path)
    assert output.count("shipping order") == 5
    assert "5 messages reached the limit of 5" in output


def test_ci_runs_the_readmes_test_command():
    line = re.search(r".*bin/nox$", (ROOT / "README.md").read_text(), re.M)[0]
    assert line in (ROOT / ".ci/run").read_text()


def links(page):
    """The file that each link leads to, and its anchor."""
    text = FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert set((ROOT / "docs").glob("*.md")) - listed == set()


def test_the_contributors_page_lists_every_nox_session_and_folder():
    sessions = re.findall(
        r"^def (\w+)\(session.*\n +\"\"\"", (ROOT / "noxfile.py").read_text(), re.M
    )
    folders = [f"{each.parent.name}/" for each in ROOT.glob("nexus_trio/*/__init__.py")]
    assert "tests" in sessions
    page = (ROOT / "docs/contributing.md").read_text()
    assert [each for each in sessions + folders if f"`{each}`" not in page] == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text()))
    files = [*ROOT.glob("nexus_trio/**/*.py"), *ROOT.glob("tests/**/*.py")]
    assert named
    assert [each for each in named if not any(file.match(each) for file in files)] == []


def test_the_picture_of_the_stages_has_every_stage():
    drawn = re.findall(r'class="name mid".*>(.+)<', (ROOT / "docs/stages.svg").read_text())
    assert set(drawn) == {each.lower().replace("_", " ") for each in vars(stages) if each.isupper()}


def test_every_public_name_is_exported_and_in_the_reference():
    public = {n for n, v in vars(nexus_trio).items() if n[0] != "_" and type(v) is not type(os)}
    assert public == set(nexus_trio.__all__)
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in sorted(public) if not re.search(rf"\b{name}\b", reference)] == []
