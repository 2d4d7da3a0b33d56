"""The command lines that stand in the supervisor files of Symfony's workers."""

import os

import pytest

from nexus_trio import Worker
from tests.cli.conftest import PRELUDE

APP = "orders:worker"
CONSUME = ("consume", APP, "--until-empty")
THREE = """
worker = Worker({
    "b": "sqlite:///orders.db?queue=b",
    "out": Endpoint("sqlite:///orders.db?queue=out", consume=False),
    "a": "sqlite:///orders.db?queue=a",
    "c": "sqlite:///orders.db?queue=c",
})

@worker.handler
async def ship(order: OrderPlaced):
    note(order.order_id)
"""


@pytest.fixture
def runs(monkeypatch):
    """The worker and the arguments of each run, which ends at once."""
    calls = []

    async def run(self, **arguments):
        calls.append({"worker": self, **arguments})

    monkeypatch.setattr(Worker, "run", run)
    return calls


@pytest.mark.parametrize(
    ("arguments", "order"),
    [
        ("c a b", [3, 1, 2]),
        ("--no-reset c --keepalive --sleep=0 a", [3, 1]),
        ("--all", [2, 1, 3]),
        ("--all --exclude-receivers=a", [2, 3]),
        ("--all --exclude-receivers=b --exclude-receivers c", [1]),
    ],
)
def test_endpoints_are_consumed_in_priority_order(cli, project, arguments, order):
    project.write("orders.py", PRELUDE, THREE)
    for number, name in enumerate(["a", "b", "c", "out"], 1):
        lines = f'{{"order_id": {number}}}\n' * 5
        cli("send", APP, "OrderPlaced", "--file=-", "--to", name, input=lines)
    cli(*CONSUME, *arguments.split())
    assert project.handled() == [number for number in order for _ in range(5)]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("a --all", "not both"),
        ("--exclude-receivers=a", "only together with --all"),
        ("--all --exclude-receivers=typo", "no endpoint 'typo'"),
        ("--all --exclude-receivers=a --exclude-receivers=b --exclude-receivers=c", "leaves no"),
        ("a --queues=fast", "'a' is sqlite://, and all of it would be consumed"),
        ("typo --queues=fast", "no endpoint 'typo'"),
        ("--queues=", "must not be empty"),
        ("--keepalive a", "--keepalive"),
        ("--fetch-size=0", "--fetch-size"),
    ],
)
def test_what_would_change_the_result_is_refused_with_the_reason(cli, project, arguments, reason):
    project.write("orders.py", PRELUDE, THREE)
    assert reason in cli(*CONSUME, *arguments.split(), code=2).stderr


def test_queues_reaches_only_the_endpoints_that_are_consumed(cli, project, runs):
    amqp = "Endpoint('amqp://broker.invalid', options={'heartbeat': 9})"
    project.write("orders.py", PRELUDE, f"worker = Worker(dict(a={amqp}, b={amqp}))")
    cli(*CONSUME, "a", "--queues=x", "--queues", "y")
    assert [each.options for each in runs[0]["worker"].endpoints.values()] == [
        {"heartbeat": 9, "only_queues": ["x", "y"]},
        {"heartbeat": 9},
    ]


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        *[(text, 128) for text in ("128M", "128m", "128mb", "128MB", "128MiB", "128 MB")],
        *[("131072K", 128), ("134217728", 128), ("1G", 1024), ("1.5G", 1536), ("0.5gb", 512)],
    ],
)
def test_sizes_are_read_as_people_write_them(cli, runs, text, mib):
    cli(*CONSUME, f"--memory-limit={text}")
    assert runs[0]["thresholds"].memory_limit_bytes == mib * 2**20


@pytest.mark.parametrize("text", ["1,5G", "128MM", "M", "-1", "0"])
def test_a_size_that_could_be_misread_is_refused(cli, text):
    assert "such as 512K, 128M or 1.5G" in cli(*CONSUME, f"--memory-limit={text}", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", []),
        ("-vv -n --keepalive=10 --no-reset=100", ["keepalive", "no-reset", "verbose", "no-inter"]),
        ("--fetch-size 8 --bus=command.bus --verbose=2", ["fetch-size", "bus", "verbose"]),
    ],
)
def test_flags_without_effect_get_one_log_line(project, arguments, named):
    project.fill(2)
    log = project.run(*CONSUME, *arguments.split()).stderr
    lines = [line for line in log.splitlines() if "no effect" in line]
    assert [line.count("--") for line in lines] == ([len(named)] if named else [])
    assert all(f"--{name}" in lines[0] for name in named)
    assert project.handled() == [0, 1]


def test_env_and_no_debug_are_set_before_the_import(cli, project, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "APP_ENV": "dev", "APP_DEBUG": "1"})
    project.app(before="note(os.environ['APP_ENV'] + os.environ['APP_DEBUG'])")
    cli(*CONSUME)
    cli(*CONSUME, "--env=prod", "--no-debug")
    assert project.read("notes").split() == ["dev1", "prod0"]


def test_quiet_leaves_only_what_went_wrong(project):
    project.app("raise UnrecoverableError('out of stock')")
    project.fill(1)
    log = project.run(*CONSUME, "-q", "-vv").stderr
    assert "out of stock" in log
    assert "INFO" not in log


def test_no_ansi_draws_nothing_on_a_terminal(project):
    project.app("await trio.sleep(0.3)")
    project.fill(2)
    terminal = project.start_on_terminal(*CONSUME, "--no-ansi")
    assert terminal.wait() == 0
    assert "2 messages processed" in terminal.text
    assert "\x1b" not in terminal.text
