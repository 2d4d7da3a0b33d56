"""A partition against a plain model, and the stored formats. No broker is needed."""

import base64
import gc
import json
import random
import time
import weakref
import zlib
from types import SimpleNamespace

import pytest

from nexus_trio import ConfigurationError
from nexus_trio.transports.kafka import columns
from nexus_trio.transports.kafka.budget import LEAD
from nexus_trio.transports.kafka.ledger import History, origin_of, was_made_anew
from nexus_trio.transports.kafka.metadata import restore
from nexus_trio.transports.kafka.records import Note, deliveries_of, take_note
from tests.transports.kafka.owner import Owner, offsets, record


@pytest.mark.parametrize("seed", range(40))
def test_each_owner_finds_exactly_what_the_last_one_committed(seed):
    rng = random.Random(seed)
    log = [offset for offset in range(400) if rng.random() < 0.8]
    owner, finished = Owner(log), set()
    known = dict.fromkeys(log, (0, 0, False, 0))  # attempts, crashes, suspect, delay
    weights = {"fetch": 3, "get": 5, "finish": 10, "back": 2, "record": 3, "crash": 1, "stop": 1}
    for step in rng.choices(list(weights), list(weights.values()), k=400):
        held = rng.choice(list(owner.held)) if owner.held else None
        match step:
            case "fetch":
                owner.fetch(rng.randint(1, 30))
            case "get":
                taken = owner.get(rng.randint(1, 8))
                assert offsets(taken) == sorted(set(offsets(taken)) - finished)
                for d in taken:
                    assert (d.attempts, d.crashes, d.suspect, round(d.delay, -3)) == known[
                        int(d.id)
                    ]
            case "finish" if held:
                owner.finish([held])
                owner.commit()
                finished.add(int(held.id))
            case "back" | "record" if held:
                state = [rng.choice([0, 0, most]) for most in (3, 2, True, 9000)]
                held.attempts, held.crashes, held.suspect, held.delay = state
                known[int(held.id)] = tuple(state)
                (owner.hand_back if step == "back" else owner.record)([held])
                owner.commit()
            case "crash":
                saved = restore(*owner.committed)
                ahead = range(saved.frontier, saved.tail_end)
                assert len(ahead) <= LEAD
                for offset in {*offsets(owner.held), *ahead} & known.keys():
                    attempts, crashes, _, delay = known[offset]
                    known[offset] = attempts, crashes, True, delay
                owner = owner.heir()
            case "stop":
                owner.stop()
                owner = owner.heir()
        saved = restore(*owner.committed)
        assert {offset for offset in log if saved.is_finished(offset)} == finished
    assert sorted([*finished, *offsets(owner.drain())]) == log


def test_a_trickle_waits_for_no_commit_and_is_suspect_all_the_same():
    owner = Owner(range(100))
    for _ in range(3):
        owner.finish(owner.get_all(1))
        owner.commit()
    committed = owner.committed
    [running] = owner.get_all(1)
    assert owner.committed is committed
    [again] = owner.heir().get_all(1)
    assert (again.id, again.suspect) == (running.id, True)


def test_nothing_is_handed_over_past_a_message_that_came_back_meanwhile():
    owner = Owner(range(3))
    first = owner.get_all(1)
    taken, _ = owner.partition.take(2, 100)
    assert owner.partition.may_hand_over(taken)
    owner.hand_back(first)
    assert not owner.partition.may_hand_over(taken)
    owner.partition.put_back(taken)
    assert offsets(owner.get(5)) == [0, 1, 2]


@pytest.mark.parametrize("largest", [0, 1, 2, 5, 15, 16, 255, 256, 70_000, 2**63])
def test_columns_come_back_as_they_were(largest):
    rng = random.Random(largest)
    some = [[rng.randint(0, largest) for _ in range(count)] for count in (0, 1, 7, 8, 1001)]
    assert columns.decompress(columns.compress(["a\nb"], some)) == (["a\nb"], some)


def test_records_that_differ_only_in_their_ids_share_their_headers():
    typed, stamp = ("type", b"A"), "X-Nexus-Message-Id"
    records = [
        record(0, (typed, (stamp, b"a")), 1500),
        record(1, (typed, (stamp, b"b")), -1),
        record(2, (typed,)),
        record(3, ((stamp, b"\xff"), ("X-Nexus-Sent-At", b"7.25"), typed), 1500),
        record(4, (typed, ("X-Nexus-Sent-At", b"nan"), (stamp, None)), 1500),
    ]
    found = deliveries_of(records, Owner([]).partition, "", timestamps=True)
    assert [(d.message_id, d.sent_at) for d in found] == [
        ("a", 1.5), ("b", None), ("t-0-2", None), ("\\xff", 7.25), ("t-0-4", 1.5),
    ]  # fmt: skip
    assert [d.headers for d in found] == [{"type": "A"}] * 5
    assert found[0].headers is found[1].headers is found[2].headers


# Brokers hold these. Never change a sample; a new format gets a new one.

METADATA_1 = "nexus-trio/1:cwPm;K@9)^3<5Dj_W+WqA^5kkww7o(j58{NhIM;cxduG"
HORIZON_1 = "nexus-trio/1:cwUP()`^Y<Aw#2B02O}&Lj"
METADATA_2 = (
    "nexus-trio/2:cmXuQu@QhU5Cg%SS}xGPZ3b%5D5L=f`X^%7E{UcN{jh})3KoMx!Hp10jC"
    "C$0xTJ}T;<?|8T~ZS4K?gV0gBd)TNw!an0I^g7!~@VAzyPGD8c6"
)
SAVED_AT_2 = 1_800_000_000
NOTES_1 = {
    b'{"version":1,"kind":"parked","topic":"t","group":"g","id":"0-7","error":"no",'
    b'"traceback":"here","attempts":4,"failed_at":1.5}': Note(
        1, "parked", "t", "g", id="0-7", error="no", traceback="here", attempts=4, failed_at=1.5
    ),
    b'{"version":1,"kind":"requeued","topic":"t","group":"g","ends":[3],"null":true}': Note(
        1, "requeued", "t", "g", ends=[3], null=True
    ),
    b'{"version":1,"kind":"removed","topic":"t","group":"g","ends":[4,5]}': Note(
        1, "removed", "t", "g", ends=[4, 5]
    ),
}


def test_commit_metadata_of_version_1_is_read():
    ledger = restore(100, METADATA_1)
    assert (list(ledger.pending), ledger.frontier) == ([100, 101, 107], 120)
    assert ledger.histories == {100: History(0, 0, True), 101: History(2, 0, True)}


def test_version_1_is_written_as_its_first_readers_expect():
    owner = Owner(range(100, 120), (100, ""))
    first, second, *rest = owner.get_all()
    second.attempts = 2
    owner.record([second])
    owner.finish([delivery for delivery in rest if delivery.id != "107"])
    owner.commit()
    prefix, _, text = owner.committed[1].partition(":")
    saved = json.loads(zlib.decompress(base64.b85decode(text)))
    assert (prefix, saved[:4]) == ("nexus-trio/1", [int(first.id), [2, 5, 1, 12], [0, 2, 0], 108])


@pytest.mark.parametrize("delay", [None, 0, 60], ids=["finished", "version 1", "version 2"])
def test_a_commit_says_which_topic_its_offsets_count_in(delay):
    owner = Owner(range(1))
    owner.partition.ledger.origin = (2**32 - 1, 7)
    [delivery] = owner.get_all()
    delivery.attempts, delivery.delay = 1, delay
    (owner.finish if delay is None else owner.record)([delivery])
    owner.stop()
    assert restore(*owner.committed).origin == (2**32 - 1, 7)


def test_a_copy_of_a_topic_in_another_cluster_is_not_read_again():
    def topic(cluster, id):
        return SimpleNamespace(cluster_id=cluster, id=id)

    origin = origin_of(topic("old", b"1"))
    others = [topic("old", b"1"), topic("old", b"2"), topic("new", b"2"), topic("old", None)]
    assert [was_made_anew(origin, each) for each in others] == [False, True, False, False]


def test_version_1_can_name_suspects_past_its_frontier():
    owner = Owner(range(20), (3, HORIZON_1))
    assert [d.suspect for d in owner.get_all(2)] == [True, True]
    owner.stop()
    assert owner.committed[1].startswith("nexus-trio/1:")
    assert offsets(d for d in owner.heir().get_all() if d.suspect) == list(range(3, 12))


def test_commit_metadata_of_version_2_is_read(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED_AT_2 + 100)
    owner = Owner(range(1005), (100, METADATA_2))
    found = [(int(d.id), d.attempts, d.crashes, d.suspect, round(d.delay)) for d in owner.drain()]
    assert found == [
        (100, 0, 0, False, 0), (101, 2, 0, False, 3500), (107, 0, 3, True, 0),
        (999, 2, 0, False, 0), (1002, 1, 1, True, 500), (1003, 1, 1, True, 500),
        (1004, 0, 0, False, 0),
    ]  # fmt: skip


def test_a_clock_that_is_behind_makes_no_wait_longer_than_it_was(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED_AT_2 - 86_400)
    assert round(Owner(range(102), (100, METADATA_2)).get_all()[1].delay) == 3600


@pytest.mark.parametrize(
    "metadata", [METADATA_1, METADATA_1[:-9], METADATA_2, METADATA_2[:-9], "another's", "", None]
)
def test_metadata_that_is_not_for_this_offset_finishes_nothing(metadata):
    assert restore(50, metadata).unfinished(0, 200) == 150


def test_metadata_of_a_later_version_is_refused():
    with pytest.raises(ConfigurationError, match="newer"):
        restore(0, "nexus-trio/3:")


@pytest.mark.parametrize(("raw", "note"), NOTES_1.items(), ids=["parked", "requeued", "removed"])
def test_notes_of_version_1_are_read(raw, note):
    record = SimpleNamespace(value=b"", headers=(("type", b"A"), ("X-Nexus-Failed", raw)))
    assert take_note(record, "t", "other") is None
    assert take_note(record, "t", "g") == note
    assert (record.headers, record.value) == ((("type", b"A"),), None if note.null else b"")


def test_a_partition_that_is_lost_takes_its_records_with_it():
    owner = Owner(range(100))
    owner.fetch(100)
    owner.hand_back(owner.get(50)[:20])
    owner.partition.disown()
    partition = weakref.ref(owner.partition)
    gc.disable()  # a full collection may be a long way off
    try:
        del owner
        assert partition() is None
    finally:
        gc.enable()
