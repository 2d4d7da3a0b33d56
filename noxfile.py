"""`nox` runs every check. `nox -l` lists the other sessions."""

import itertools
from collections.abc import Sequence

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "layers", "docs", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = ",".join(PROJECT["project"]["optional-dependencies"])
NEWEST_PYTHON = "3.15"
# Hundreds of workers are started, and each would otherwise compile the package anew.
COMPILED = {"PYTHONDONTWRITEBYTECODE": None}


def install(session: nox.Session, *groups: str, also: Sequence[str] = ()) -> None:
    session.install("-e", f".[{EXTRAS}]", *nox.project.dependency_groups(PROJECT, *groups), *also)


def run_tests(session: nox.Session) -> None:
    # One more than two cores, since many tests spend their time waiting for a server.
    session.run("pytest", *(session.posargs or ["-n", "3", "--dist", "worksteal"]), env=COMPILED)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting, of the tests too."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with strict mypy."""
    install(session, "types")
    session.run("mypy")


@nox.session
def layers(session: nox.Session) -> None:
    """Check that imports point down, and go round in no circle."""
    session.install("import-linter")
    session.run("lint-imports", env={"PYTHONPATH": "."})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site, in build/site. Warnings fail."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict", "--config-file", ".mkdocs.yml")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after `--` go to pytest."""
    install(session, "test")
    run_tests(session)


@nox.session
def simulate(session: nox.Session) -> None:
    """Simulate 10,000 seeds on all cores, or a count or a range such as `-- 200-299`."""
    install(session, "test")
    session.run("python", "-m", "tests.simulation", *session.posargs, env=COMPILED)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks, or those named after `--`."""
    install(session, "bench")
    session.run("python", "-m", "tests.benchmarks", *session.posargs, env=COMPILED)


@nox.session
def kafka(session: nox.Session) -> None:
    """Serve Kafka on 127.0.0.1:9092 for the examples. With `-- fetch`, only get its jars."""
    session.install("trustme")
    session.run("python", "-m", "tests.support.kafka_server", *session.posargs)


@nox.session
def postgresql(session: nox.Session) -> None:
    """Serve PostgreSQL on 127.0.0.1:5432 for the examples, or on the port after `--`."""
    session.install("psutil", *PROJECT["project"]["optional-dependencies"]["postgres"])
    session.run("python", "-m", "tests.support.postgresql_server", *session.posargs)


@nox.session
def course(session: nox.Session) -> None:
    """Make the course's pictures, excerpts and outputs from its lesson files."""
    session.install("-e", ".")
    session.run("python", "examples/course/build.py")


@nox.session
def soak(session: nox.Session) -> None:
    """Kill, freeze and recycle real workers on each broker, or on those named after `--`."""
    install(session, "test")
    session.run("python", "-m", "tests.soak", *session.posargs, env=COMPILED)


@nox.session
def bank(session: nox.Session) -> None:
    """Audit examples/bank after kills and restarts, on each broker or those named after `--`."""
    install(session, "test")
    session.run("python", "-m", "tests.bank", *session.posargs, env=COMPILED)


@nox.session
def races(session: nox.Session) -> None:
    """Race real processes on schedules, unique values and replies, on each broker with state."""
    install(session, "test")
    session.run("python", "-m", "tests.races", *session.posargs, env=COMPILED)


@nox.session
def scale(session: nox.Session) -> None:
    """Measure waiting retries, crashes and the on-call commands at full size, on each broker."""
    install(session, "test")
    session.run("python", "-m", "tests.scale", *session.posargs, env=COMPILED)


@nox.session
def cluster(session: nox.Session) -> None:
    """Kill, freeze and restart each node of replicated brokers, or of those named after `--`."""
    install(session, "test")
    session.run("python", "-m", "tests.cluster", *session.posargs, env=COMPILED)


@nox.session(venv_backend="micromamba", venv_params=["--channel", "conda-forge"])
@nox.parametrize(
    ("python", "lowest"), [("3.11", True), (NEWEST_PYTHON, False)], ids=["lowest", "newest"]
)
def versions(session: nox.Session, lowest: bool) -> None:
    """Run the tests on the lowest versions that we declare, and on the newest there are."""
    server = "redis-server=6.2" if lowest else "valkey-server"
    session.conda_install(
        server, "postgresql=13" if lowest else "postgresql", channel="conda-forge"
    )
    session.env["NEXUS_TEST_POSTGRESQL_BIN"] = session.bin
    session.env["NEXUS_TEST_REDIS_SERVER"] = f"{session.bin}/{server.partition('=')[0]}"
    project = PROJECT["project"]
    declared = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    pins = [each.replace(">=", "==") for each in declared] if lowest else ["--upgrade", *declared]
    if lowest:
        pins.append("django<5.2")  # a later one refuses PostgreSQL 13
    install(session, "test", also=pins)
    run_tests(session)
