"""The scheduler's rules, each by itself. None of them waits, or needs a receiver."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_trio import Abilities, RetryAfter, RetryPolicy, UnrecoverableError
from nexus_trio.messenger.receiver.rules.lanes import Lanes
from nexus_trio.messenger.receiver.rules.priority import Priority
from nexus_trio.messenger.receiver.rules.retries import (
    Park,
    Retry,
    Split,
    Timetable,
    after_failure,
    can_wait_in_broker,
    pause_before,
)
from nexus_trio.messenger.receiver.rules.stages import OFFERED, RUNNING, WAITING
from nexus_trio.messenger.receiver.rules.suspects import FEW, Isolation, Verdict, judge
from nexus_trio.messenger.receiver.rules.window import MAX_PREFETCH, Fetch, Pool, Window

# Key order


class Item:
    def __init__(self, keys):
        self.keys = tuple(keys)


KEYS = st.lists(st.integers(0, 3), max_size=2, unique=True)


@given(st.lists(KEYS | st.integers(0, 50)))
def test_lanes_behave_as_one_list_for_each_key(steps):
    lanes, model = Lanes(), []

    def fronts():
        return {key: item for item in reversed(model) for key in item.keys}

    for step in steps:
        before = fronts()
        if isinstance(step, list):
            model.append(item := Item(step))
            assert lanes.join(item) == len(before.keys() & set(step))
        elif model:
            item = model.pop(step % len(model))
            new = [fronts()[k] for k in item.keys if before[k] is item and k in fronts()]
            assert lanes.leave(item) == new
        assert {key: lanes.first(key) for key in fronts()} == fronts()
        assert len(lanes) == len(fronts())


@given(st.lists(st.tuples(KEYS, st.booleans(), st.booleans())))
def test_the_followers_of_an_item_are_all_that_would_overtake_it(rows):
    lanes, chosen, counted, expected, left_keys = Lanes(), [], set(), set(), set()
    for keys, is_chosen, counts in rows:
        lanes.join(item := Item(keys))
        chosen += [item] * is_chosen
        counted |= {item} if counts else set()
        if is_chosen or (counts and left_keys.intersection(keys)):
            expected.add(item)
            left_keys.update(keys)
    found = lanes.with_followers(chosen, counted.__contains__)
    assert (found[: len(chosen)], set(found), len(found)) == (chosen, expected, len(expected))


# Priority


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans())))
def test_a_rank_is_outranked_while_a_lower_number_has_work(steps):
    priority, working = Priority(), set()

    def outranked():
        return [priority.outranks(rank) for rank in range(4)]

    for receiver, has_work in steps:
        before = outranked()
        (working.add if has_work else working.discard)(receiver)
        changed = priority.update(receiver, receiver // 2, has_work=has_work)
        assert outranked() == [any(each // 2 < rank for each in working) for rank in range(4)]
        assert changed == (outranked() != before)
        assert not priority.outranks(None)


# Retries


@pytest.mark.parametrize(
    ("error", "attempts", "in_hand", "outcome"),
    [
        (ValueError(), 0, 1, Retry(1, uses_attempt=True)),
        (ValueError(), 2, 1, Retry(4, uses_attempt=True)),
        (ValueError(), 3, 1, Park()),
        (UnrecoverableError(), 0, 1, Park()),
        (ExceptionGroup("", [UnrecoverableError()]), 0, 1, Park()),
        (RetryAfter(600), 3, 1, Retry(600, uses_attempt=False)),
        (RetryAfter(600), 0, 9, Retry(600, uses_attempt=False)),
        (ValueError(), 3, 9, Split(5)),
        (UnrecoverableError(), 0, 2, Split(1)),
        (TimeoutError(), 0, 9, Split(1)),
    ],
)
async def test_what_follows_a_failure(error, attempts, in_hand, outcome):
    # Async only because a policy draws its jitter from a source that belongs to the run.
    assert after_failure(error, attempts, in_hand, RetryPolicy(jitter=0)) == outcome


def test_a_message_that_keeps_coming_back_pauses_for_up_to_a_second():
    assert [pause_before(n) for n in (0, 1, 2, 4, 5, 10**6)] == [0, 0.1, 0.2, 0.8, 1, 1]


@pytest.mark.parametrize(
    ("abilities", "unkeyed", "keyed"),
    [
        (Abilities(stores_waits=True), False, False),
        (Abilities(defers=True), True, False),
        (Abilities(defers=True, keeps_order=True), True, True),
    ],
)
def test_a_retry_waits_in_the_broker_only_if_its_key_stays_in_order(abilities, unkeyed, keyed):
    assert can_wait_in_broker(abilities, broker_key=False, route_key=False) == unkeyed
    assert can_wait_in_broker(abilities, broker_key=True, route_key=False) == keyed
    assert not can_wait_in_broker(abilities, broker_key=False, route_key=True)


@given(st.lists(st.tuples(st.sampled_from(["add", "discard", "pop"]), st.integers(0, 20))))
def test_a_timetable_behaves_as_a_sorted_list(steps):
    timetable, model = Timetable(), {}
    for item, (step, number) in enumerate(steps):
        if step == "add":
            timetable.add(item, number)
            model[item] = number
        elif step == "discard":
            timetable.discard(number)
            model.pop(number, None)
        else:
            due = sorted((each for each in model if model[each] <= number), key=model.get)
            assert timetable.pop_due(number) == due
            model = {each: at for each, at in model.items() if at > number}
        assert len(timetable) == len(model)
        assert timetable.next_due == min(model.values(), default=math.inf)


def test_a_timetable_keeps_nothing_for_the_messages_that_left_it():
    timetable = Timetable()
    timetable.add("stays", 1)
    for item in range(1000):
        timetable.add(item, 86_400)
        timetable.discard(item)
    assert len(timetable._heap) <= 2


# Suspects


@pytest.mark.parametrize(
    ("max_retries", "verdicts"),
    [
        (0, "RUN ONE_AT_A_TIME ALONE PARK"),
        (3, "RUN FEW_AT_A_TIME ONE_AT_A_TIME ALONE PARK"),
        (4, "RUN FEW_AT_A_TIME FEW_AT_A_TIME ONE_AT_A_TIME ALONE PARK"),
    ],
)
def test_each_crash_leaves_a_suspect_less_company(max_retries, verdicts):
    crashes = range(1, len(verdicts.split()) + 1)
    found = [judge(count, 0, max_retries, crashes_stored=True).name for count in crashes]
    assert found == verdicts.split()


@given(st.integers(0, 10), st.integers(0, 10), st.booleans())
def test_only_a_crash_that_it_had_to_itself_parks_a_suspect(max_retries, attempts, stored):
    crashes, attempts, verdicts = 1, min(attempts, max_retries), []
    while Verdict.PARK not in verdicts:
        verdicts.append(judge(crashes, attempts, max_retries, crashes_stored=stored))
        crashes, attempts = (crashes + 1, attempts) if stored else (1, attempts + 1)
    assert verdicts[-2:] == [Verdict.ALONE, Verdict.PARK]


def test_suspects_that_are_nearest_to_a_verdict_go_first_and_have_less_company():
    isolation = Isolation()
    for item in range(40):
        isolation.add(item, Verdict.FEW_AT_A_TIME)
    isolation.add("one", Verdict.ONE_AT_A_TIME)
    isolation.add("alone", Verdict.ALONE)
    rounds = []
    while isolation.active:
        turns = isolation.next_turns(0, others_running=False)
        assert not isolation.next_turns(0, others_running=True)
        rounds.append((turns[0], len(turns), isolation.holds_others_back))
        for item in turns:
            isolation.end_turn(item)
    few = [(0, FEW, False), (FEW, FEW, False), (2 * FEW, 40 - 2 * FEW, False)]
    assert rounds == [("alone", 1, True), ("one", 1, False), *few]


def test_nothing_waits_for_a_suspect_that_has_left():
    isolation = Isolation()
    isolation.add("suspect", Verdict.ALONE)
    isolation.next_turns(0, others_running=True)
    isolation.remove("suspect")
    assert (isolation.holds_others_back, isolation.changes_at) == (False, math.inf)


def test_waiting_for_a_long_call_to_end_takes_a_tenth_of_the_time():
    isolation, now, spans = Isolation(), 0, []
    isolation.add("suspect", Verdict.ALONE)
    for _ in range(4):
        assert not isolation.next_turns(now, others_running=True)
        spans.append((isolation.holds_others_back, isolation.changes_at - now))
        now = isolation.changes_at
    assert spans == [(True, 2), (False, 18), (True, 4), (False, 36)]
    assert isolation.next_turns(now, others_running=False) == ["suspect"]


# The window


def pool_of(slots, *, running=0, offered=0, waiting=0, keyed=False):
    pool = Pool(keyed=keyed)
    pool.slots = slots
    pool.counts[RUNNING], pool.counts[OFFERED], pool.counts[WAITING] = running, offered, waiting
    return pool


def room(window, now):
    return sum(fetch.limit for fetch in window.fetches(now))


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.floats(0, 5))),
    st.integers(1, 2000),
    st.integers(0, 8000),
)
def test_the_window_feeds_every_slot_is_bounded_and_fades(history, slots, busy):
    pool = pool_of(slots, offered=busy, waiting=5000)
    window, now, most = Window([pool], Abilities()), 0, Abilities().max_fetch
    for count, pause in history:
        pool.finished += count
        window.measure(now)
        now += pause
    ahead = min(pool.finished, MAX_PREFETCH)
    assert min(slots - busy, most) <= room(window, now) <= most
    assert room(window, now) <= max(slots + ahead - busy, 0)
    assert room(window, now + 60) == min(max(slots - busy, 0), most)


def test_a_backlog_is_skipped_where_the_broker_can_and_gets_fetches_of_its_own():
    slow, fast = pool_of(2, running=2, offered=5), pool_of(3)
    window = Window([slow, fast], Abilities(skips_types=True))
    assert (window.fetches(0), window.in_the_way()) == ([], [slow])
    window.overflowed(slow)
    assert window.fetches(0) == [Fetch(3, [slow], unwanted=[slow])]

    slow.counts[RUNNING], slow.counts[OFFERED] = 1, 0
    own, _ = window.fetches(0)
    assert own == Fetch(1, [fast], slow, unwanted=[fast])
    window.fetched(own, [], 0, now=0, usable=False)
    assert window.fetches(0) == [Fetch(4, [], unwanted=[])]


def test_a_backlog_is_read_past_in_growing_steps_if_no_other_worker_could_take_it():
    slow, fast = pool_of(2, running=2, offered=5), pool_of(3)
    window, limits = Window([slow, fast], Abilities(shares_work=False)), []
    window.overflowed(slow)
    for usable in (False, False, True, True):
        [fetch] = window.fetches(0)
        limits.append(fetch.limit)
        window.fetched(fetch, [slow], fetch.limit, now=0, usable=usable)
    assert limits == [3, 6, 12, 3]


def test_idle_slots_fetch_no_more_of_a_backlog_that_cannot_be_passed():
    slow, idle = pool_of(2, running=2, offered=5), pool_of(500)
    window = Window([slow, idle], Abilities())
    window.hands_back(slow)
    assert (window.fetches(0), window.is_held_up) == ([], True)


def test_a_keyed_backlog_is_read_past_only_when_another_keyed_message_is_behind_it():
    slow, fast = pool_of(2, running=2, offered=5, keyed=True), pool_of(3, keyed=True)
    window = Window([slow, fast], Abilities(skips_types=True))
    window.overflowed(slow)
    [probe] = window.fetches(0)
    assert (probe.skipped, fast in probe.unwanted) == ([slow], True)
    window.fetched(probe, [fast], 1, now=0, usable=False)
    assert [window.fetches(now)[0].skipped for now in (29, 31)] == [[], [slow]]


def test_keyed_pools_leave_the_end_of_the_caps_to_the_others():
    hot, plain = pool_of(10, running=1, waiting=7500, keyed=True), pool_of(3)
    window = Window([hot, plain], Abilities(skips_types=True))
    assert [window.fetches(0, near_cap=near)[0].skipped for near in (False, True)] == [[], [hot]]


def test_each_retry_that_finds_the_slots_full_lets_one_new_message_in():
    pool = pool_of(1, running=1, offered=50)
    window = Window([pool], Abilities())
    assert window.fetches(0) == []
    window.retry_is_due(pool)
    [fetch] = window.fetches(0)
    window.fetched(fetch, [pool], 1, now=0, usable=True)
    assert (fetch.limit, window.fetches(0)) == (1, [])


@pytest.mark.parametrize("stage", ["offered", "waiting"])
@pytest.mark.parametrize(("rate", "surplus"), [(0, 1000), (100, 900), (500, 0)])
def test_a_surplus_is_what_two_seconds_have_not_got_through(stage, rate, surplus):
    pool, found = pool_of(1, running=1, **{stage: 1000}), []
    for now in range(3):
        pool.finished = rate * now
        done = pool.done_while_overfull(now)
        found.append(0 if done is None else pool.surplus(1000, done))
    assert found == [0, 0, surplus]
