"""How much can wait in one commit's metadata, and what is rounded to make it fit. No broker."""

import random
import time

import pytest

from nexus_trio.transports.kafka.metadata import version_1
from tests.transports.kafka.owner import Owner, offsets

#: Checksums of the greatest length.
ORIGIN = 3**20, 11**9


@pytest.fixture(autouse=True)
def no_time_passes(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)


def fail(owner, deliveries, delay, attempts=lambda: 1):
    for delivery in deliveries:
        delivery.attempts, delivery.delay = attempts(), delay()
    owner.record(deliveries)
    owner.commit()


def inherited(owner):
    """Pairs of what the owner holds and what its heir gets, which has the same counts."""
    held, ledger = list(owner.held), owner.partition.ledger
    again = owner.heir().get_all(len(held))
    assert offsets(again) == offsets(held) == list(ledger.pending)
    assert [(d.attempts, d.crashes) for d in again] == [(d.attempts, d.crashes) for d in held]
    pairs = list(zip(held, again, strict=True))
    assert all(new.delay >= old.delay - 1e-6 for old, new in pairs)
    return pairs


def overfull():
    """It has inherited twice as many messages as it would let in, as it may from 0.1.0."""
    return Owner(range(10_000), (0, version_1(0, [10_000, 0], [], 0, None)))


def run_until_blocked(owner, fails, delay):
    while not owner.partition.blocked:
        assert owner.unread or owner.partition.buffer
        owner.fetch(2000)
        taken = owner.get(2000)
        failed = {delivery: None for delivery in taken if fails(int(delivery.id))}
        owner.finish([delivery for delivery in taken if delivery not in failed])
        fail(owner, failed, delay)


def test_a_few_waits_are_kept_to_the_second():
    rng, owner = random.Random(0), Owner(range(500))
    fail(owner, owner.get_all(), lambda: rng.uniform(1, 86_400))
    assert max(new.delay - old.delay for old, new in inherited(owner)) <= 1


@pytest.mark.parametrize(("jitter", "late"), [(0.1, 0.04), (0.5, 0.11)])
def test_five_thousand_fail_at_once_and_none_is_early(jitter, late):
    rng, owner = random.Random(0), Owner(range(20_000))
    taken = owner.get_all(5000)
    assert len(taken) == 5000
    fail(owner, taken, lambda: 3600 * rng.uniform(1 - jitter, 1 + jitter))
    assert max(new.delay / old.delay for old, new in inherited(owner)) <= 1 + late


def test_five_thousand_meet_every_fate_of_the_default_policy():
    rng, owner = random.Random(0), Owner(range(5000))
    owner.partition.ledger.origin = ORIGIN
    fates = {delivery: rng.randrange(5) for delivery in owner.get_all()}
    assert len(fates) == 5000
    owner.finish([delivery for delivery, fate in fates.items() if fate == 4])
    for attempts in (1, 2, 3):
        failed = [delivery for delivery, fate in fates.items() if fate == attempts]
        fail(owner, failed, lambda n=attempts: 10**n * rng.uniform(0.9, 1.1), lambda n=attempts: n)
    assert all(new.delay <= 1.25 * old.delay for old, new in inherited(owner))


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
@pytest.mark.parametrize("finished", [0, 0.05, 0.3])
def test_crashes_among_mixed_failures_change_no_count_and_repeat_nothing(share, finished, caplog):
    rng, owner = random.Random(0), Owner(range(40_000))
    owner.partition.ledger.origin = ORIGIN
    run_until_blocked(owner, lambda offset: rng.random() < share, lambda: 1)
    owner = owner.heir()
    owner.get_all(len(owner.partition.ledger.pending))
    owner.finish([delivery for delivery in owner.held if rng.random() < finished])
    # It has not run yet, is about to run as a suspect, or waits for seconds, minutes or a day.
    fates = [(0, 0), (2, 0), (0, 4), (0, 600), (0, 86_400)]
    for delivery in owner.held:
        delivery.attempts = rng.randint(0, 3)
        delivery.crashes, delivery.delay = rng.choice(fates)
    for isolated in rng.sample(list(owner.held), 100):
        isolated.crashes, isolated.delay = rng.randint(3, 5), 0
    owner.record(owner.held)
    owner.commit()
    assert all(new.delay <= 11 * old.delay + 61 for old, new in inherited(owner))
    assert not caplog.text


@pytest.mark.parametrize(
    ("share", "least"), [(0.01, 1800), (0.1, 2400), (0.5, 3400), (1, 4900), ("even", 3000)]
)
def test_a_partition_stops_while_all_its_waits_still_fit(share, least):
    rng, owner = random.Random(0), Owner(range(250_000 if share == 0.01 else 50_000))
    owner.partition.ledger.origin = ORIGIN
    fails = (lambda o: o % 5 == 0) if share == "even" else (lambda o: rng.random() < share)
    run_until_blocked(owner, fails, lambda: rng.uniform(540, 660))
    assert len(owner.held) >= least
    assert f"{len(owner.held):,} of them waiting for a retry" in owner.partition.why_blocked()

    # They go separate ways, and there is still room to say so.
    owner.finish([delivery for delivery in owner.held if rng.random() < 0.3])
    fail(owner, owner.held, lambda: rng.uniform(540, 660), lambda: rng.randint(1, 3))
    inherited(owner)
    owner.finish(list(owner.held))
    owner.commit()
    assert owner.get(1)


def test_the_gaps_of_a_compacted_log_are_paid_for_before_delivery():
    rng = random.Random(0)
    owner = Owner(log := sorted(rng.sample(range(10**9), 4000)))
    run_until_blocked(owner, lambda offset: True, lambda: 60)
    assert len(owner.held) < len(log)
    inherited(owner)
    assert offsets(owner.drain()) == log


def test_recycles_do_not_push_a_wait_further_and_further_out():
    rng, owner = random.Random(0), Owner(range(5000))
    fail(owner, owner.get_all(), lambda: rng.uniform(3000, 4000))
    first = [new.delay for _, new in inherited(owner)]
    for _ in range(10):
        owner = owner.heir()
        owner.hand_back(last := owner.get_all())
        owner.stop()
    assert all(0 <= d.delay - delay <= 2 for d, delay in zip(last, first, strict=True))


@pytest.mark.parametrize("most", [20, 5000])
def test_attempts_too_varied_to_fit_are_never_raised_and_nothing_is_repeated(most, caplog):
    rng, owner = random.Random(0), overfull()
    owner.finish([delivery for delivery in owner.get_all() if rng.random() < 0.1])
    fail(owner, owner.held, lambda: rng.uniform(1, 900), lambda: rng.randint(1, most))
    again = owner.heir().drain()
    assert offsets(again) == offsets(owner.held)
    pairs = list(zip(owner.held, again, strict=True))
    assert all(1 <= new.attempts <= old.attempts and new.delay >= old.delay for old, new in pairs)
    # The oldest still use up their attempts, however often the worker restarts.
    assert all(new.attempts == old.attempts for old, new in pairs[:100])
    assert "differ too much to fit a commit" in caplog.text


def test_no_suspect_is_given_the_crashes_of_another():
    rng, owner = random.Random(0), overfull()
    owner.finish([delivery for delivery in owner.get_all() if rng.random() < 0.1])
    for delivery in owner.held:
        delivery.crashes = rng.randint(0, 5)
    fail(owner, owner.held, lambda: rng.choice([0, 60]), lambda: rng.randint(0, 3))
    heir = owner.heir()
    heir.get_all(100)
    heir.stop()
    again = {delivery.id: delivery for delivery in heir.heir().drain()}
    for old in owner.held:
        new = again.pop(old.id)
        assert new.crashes <= old.crashes
        assert new.attempts <= old.attempts
        assert new.delay >= old.delay
    assert {(repeated.attempts, repeated.crashes) for repeated in again.values()} == {(0, 0)}


def test_a_message_whose_crashes_were_left_out_waits_until_they_can_be_counted():
    """Or it could kill one owner after another, and never be parked."""
    rng, owner = random.Random(0), overfull()
    for delivery in owner.get_all():
        delivery.crashes = rng.randint(0, 5)
    fail(owner, owner.held, lambda: rng.choice([0, 60]), lambda: rng.randint(0, 3))
    heir = owner.heir()
    assert 0 < len(heir.get_all()) < 10_000
    assert heir.partition.blocked
    assert [d.crashes for d in heir.held] == [d.crashes for d in owner.held][: len(heir.held)]


def test_a_few_long_waits_do_not_hold_up_thousands_of_short_ones():
    rng, owner = random.Random(0), overfull()
    owner.finish([delivery for delivery in owner.get_all() if rng.random() < 0.2])
    waits = iter(rng.choices([5, 300, 30 * 86_400], [50, 50, 1], k=len(owner.held)))
    fail(owner, owner.held, lambda: next(waits), lambda: rng.randint(0, 3))
    for old, new in zip(owner.held, owner.heir().drain(), strict=True):
        assert old.delay <= new.delay <= 11 * old.delay + 61


def test_version_1_is_written_whenever_it_can_say_everything(monkeypatch):
    owner = Owner(range(5))
    first, second, third, *_ = owner.get_all()

    def version():
        owner.commit()
        return owner.committed[1][:12]

    owner.finish([second])
    fail(owner, [third], lambda: 0)
    assert version() == "nexus-trio/1"
    fail(owner, [first], lambda: 5)
    assert version() == "nexus-trio/2"
    monkeypatch.setattr(time, "monotonic", lambda: 1005.0)
    assert version() == "nexus-trio/1"
    owner.finish(list(owner.held))
    owner.stop()
    assert version() == ""
