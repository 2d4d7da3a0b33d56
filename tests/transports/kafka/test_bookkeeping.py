"""Ledger and Partition against a plain model, and the stored formats. No broker is needed."""

import gc
import random
import weakref
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition

from nexus_trio import ConfigurationError
from nexus_trio.transports.kafka.ledger import MAX_METADATA, Ledger
from nexus_trio.transports.kafka.partition import Partition
from nexus_trio.transports.kafka.records import Note, take_note


class Owner:
    """Drives a partition as a member does, from what the last owner committed."""

    def __init__(self, log, commit):
        self.partition = Partition(TopicPartition("t", 0), Ledger.restore(*commit), "")
        self.unread = [offset for offset in log if offset >= commit[0]]
        self.committed, self.held = commit, []

    def fetch(self, count):
        if self.partition.may_grow and self.unread:
            batch, self.unread = self.unread[:count], self.unread[count:]
            self.partition.receive(
                [SimpleNamespace(offset=o, value=b"x", key=None, headers=()) for o in batch]
            )
            self.partition.reached(batch[-1] + 1)

    def get(self, limit):
        if not (count := min(limit, self.partition.available())):
            return []
        if self.partition.reserve(count):
            self.commit()
        taken, _ = self.partition.take(count, 2**30)
        self.held += taken
        return taken

    def commit(self):
        self.committed, state = self.partition.snapshot()
        self.partition.saved(state)
        assert len(self.committed[1].encode()) <= MAX_METADATA

    def drain(self):
        """Finish all that comes, until nothing does. Returns the offsets."""
        finished = []
        while True:
            self.fetch(500)
            self.get(500)
            if not self.held and not (self.partition.may_grow and self.unread):
                return finished
            while self.held:
                self.partition.finish(delivery := self.held.pop())
                finished.append(int(delivery.id))
            self.commit()


@pytest.mark.parametrize("seed", range(40))
def test_no_history_skips_an_unfinished_offset_or_repeats_a_committed_one(seed):
    rng = random.Random(seed)
    log = [offset for offset in range(400) if rng.random() < 0.8]
    owner, finished, durable, suspects = Owner(log, (0, "")), set(), set(), set()
    for _ in range(400):
        step = rng.choices(["fetch", "get", "finish", "back", "crash", "stop"], [3, 5, 12, 2, 1, 1])
        match step[0]:
            case "fetch":
                owner.fetch(rng.randint(1, 30))
            case "get":
                taken = owner.get(rng.randint(1, 8))
                offsets = [int(delivery.id) for delivery in taken]
                assert offsets == sorted(offsets)
                assert not durable.intersection(offsets)
                assert all(d.suspect for d in taken if int(d.id) in suspects)
            case "finish" if owner.held:
                owner.partition.finish(delivery := owner.held.pop(rng.randrange(len(owner.held))))
                finished.add(int(delivery.id))
                if rng.random() < 0.5:
                    owner.commit()
                    durable.add(int(delivery.id))
            case "back" if owner.held:
                owner.partition.hand_back(owner.held.pop(rng.randrange(len(owner.held))))
            case "crash":
                suspects |= {int(delivery.id) for delivery in owner.held}
                owner = Owner(log, owner.committed)
            case "stop":
                owner.partition.end_cleanly()
                owner.commit()
                owner = Owner(log, owner.committed)
        saved = Ledger.restore(*owner.committed)
        assert {offset for offset in log if saved.is_finished(offset)} <= finished
    assert finished.union(owner.drain()) == set(log)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowded_partition_waits_and_then_it_or_its_heir_gets_through(seed):
    rng, log = random.Random(seed), range(40_000)
    owner, finished = Owner(log, (0, "")), []
    while not owner.partition.crowded:
        owner.fetch(700)
        done = {delivery for delivery in owner.get(500) if rng.random() < 0.8}
        owner.held = [delivery for delivery in owner.held if delivery not in done]
        for delivery in done:
            owner.partition.finish(delivery)
            finished.append(int(delivery.id))
        owner.commit()
    assert not owner.partition.available()
    for each in (Owner(log, owner.committed), owner):
        assert sorted(finished + each.drain()) == list(log)


@pytest.mark.parametrize("seed", range(3))
def test_metadata_that_would_overflow_forgets_only_what_is_finished(seed):
    rng, ledger = random.Random(seed), Ledger(10**6)
    ledger.pending = dict.fromkeys(sorted(rng.sample(range(10**6), 10_000)))
    ledger.attempts = {offset: rng.randint(1, 9) for offset in ledger.pending}
    metadata = ledger.save(0)
    restored = Ledger.restore(ledger.offset, metadata)
    assert len(metadata.encode()) <= MAX_METADATA
    assert restored.pending
    assert not any(map(restored.is_finished, ledger.pending))


# Brokers hold these. Never change a sample; a new format gets a new one.

METADATA_1 = "nexus-trio/1:cwPm;K@9)^3<5Dj_W+WqA^5kkww7o(j58{NhIM;cxduG"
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
    ledger = Ledger.restore(100, METADATA_1)
    assert (list(ledger.pending), ledger.frontier) == ([100, 101, 107], 120)
    assert (ledger.attempts, ledger.suspect_below) == ({101: 2}, 105)


@pytest.mark.parametrize("metadata", [METADATA_1, METADATA_1[:-9], "another program's", "", None])
def test_metadata_that_is_not_for_this_offset_finishes_nothing(metadata):
    assert Ledger.restore(50, metadata).unfinished(0, 200) == 150


def test_metadata_of_a_later_version_is_refused():
    with pytest.raises(ConfigurationError, match="newer"):
        Ledger.restore(0, "nexus-trio/2:")


@pytest.mark.parametrize(("raw", "note"), NOTES_1.items(), ids=["parked", "requeued", "removed"])
def test_notes_of_version_1_are_read(raw, note):
    record = SimpleNamespace(value=b"", headers=(("type", b"A"), ("X-Nexus-Failed", raw)))
    assert take_note(record, "t", "other") is None
    assert take_note(record, "t", "g") == note
    assert (record.headers, record.value) == ((("type", b"A"),), None if note.null else b"")


def test_a_partition_that_is_lost_takes_its_records_with_it():
    owner = Owner(range(100), (0, ""))
    owner.fetch(100)
    for delivery in owner.get(50)[:20]:
        owner.partition.hand_back(delivery)
    owner.partition.disown()
    partition = weakref.ref(owner.partition)
    gc.disable()  # a full collection may be a long way off
    try:
        del owner, delivery
        assert partition() is None
    finally:
        gc.enable()
