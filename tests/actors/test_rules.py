import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from nexus_trio import Backoff, ConfigurationError, Mailbox, Supervision
from nexus_trio._util.errors import describe
from nexus_trio.actors.supervision import RestartBudget


def in_trio(function):
    async def main():
        return function()

    return trio.run(main)


@given(st.floats(0, 10), st.floats(1, 10), st.floats(0, 1), st.integers(1, 5000))
def test_a_backoff_stays_within_its_jitter_and_its_cap(delay, multiplier, jitter, failures):
    backoff = Backoff(delay, multiplier, 60, jitter)
    wait = in_trio(lambda: backoff.after(failures))
    assert delay * (1 - jitter) - 1e-9 <= wait <= 60


@given(st.integers(0, 5), st.lists(st.integers(0, 300), max_size=30).map(sorted))
def test_the_budget_is_spent_when_the_window_holds_too_many_failures(limit, times):
    budget = RestartBudget(Supervision(max_restarts=limit, window=60))
    spent = in_trio(lambda: [budget.spend(now) is None for now in times])
    assert spent == [
        sum(t > now - 60 for t in times[: i + 1]) > limit for i, now in enumerate(times)
    ]


@given(st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join))
def test_a_description_is_one_short_printable_line(text):
    line = describe(ValueError(text), limit=40)
    assert line.isprintable()
    assert len(line) <= 40


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Mailbox, "capacity", 0),
        (Mailbox, "capacity", float("inf")),
        (Backoff, "delay", float("nan")),
        (Supervision, "window", 0),
        (Supervision, "max_restarts", -1),
    ],
)
def test_a_wrong_setting_is_named(kind, name, value):
    with pytest.raises(ConfigurationError, match=name):
        kind(**{name: value})
