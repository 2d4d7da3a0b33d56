"""A few hundred seeds. `nox -s simulate` runs 10,000."""

import logging

import pytest

from nexus_trio.messenger.receiver.rules.suspects import Verdict, judge
from nexus_trio.testing import simulate
from tests.simulation.rush_hour import rush_hour
from tests.simulation.scenario import scenario


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_promise_holds_whatever_the_seed(first, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    simulate(scenario, seeds=range(first, first + 50))


def forget_waits(job):
    job.delivery.delay = 0
    return job.delivery


def judge_harshly(*arguments, **options):
    verdict = judge(*arguments, **options)
    return verdict if verdict is Verdict.PARK else Verdict.ALONE


@pytest.mark.parametrize(
    ("part", "bug", "finding"),
    [
        ("broker._to_hand_back", forget_waits, "ran before its retry was due"),
        ("intake.can_wait_in_broker", lambda *_, **__: False, "could run, and does not"),
        ("intake.judge", judge_harshly, "could run, and does not"),
    ],
    ids=["a hand-back forgets waits", "retries fill the caps", "every suspect runs alone"],
)
def test_the_simulation_finds_a_planted_bug(monkeypatch, caplog, part, bug, finding):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    monkeypatch.setattr(f"nexus_trio.messenger.receiver.{part}", bug)
    with pytest.raises(AssertionError, match=finding):
        simulate(rush_hour, seeds=range(50))
