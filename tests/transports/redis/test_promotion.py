"""Sends go on without a replica only while the sentinels would not promote it."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from nexus_trio import TransportError, open_transport
from nexus_trio.transports.redis import sentinels
from tests.support.brokers import SERIALIZER, Note
from tests.support.processes import wait_until
from tests.support.redis_server import (
    PASSWORD,
    SERVICE,
    USER,
    Pair,
    RedisServer,
    SentinelServer,
    new_folder,
)


@pytest.fixture
def watched(redis_server, tmp_path, monkeypatch):
    """A pair, and the means to add a sentinel that has just the permissions that the page lists."""
    monkeypatch.setattr(sentinels, "_FRESH_SECONDS", 0)
    user = "user finder on >secret +sentinel|masters +sentinel|slaves +sentinel|sentinels"
    with ExitStack() as stack:
        pair = stack.enter_context(Pair(tmp_path, persistent=False))

        def add_sentinel(replicas=1, **options):
            server = SentinelServer(
                new_folder(tmp_path), pair.primary.port, lines=[user], **{"quorum": 9, **options}
            )
            stack.enter_context(server)
            wait_until(lambda: server.healthy("REPLICAS") == replicas, "the sentinel's replicas")
            return server

        yield SimpleNamespace(pair=pair, add_sentinel=add_sentinel, stack=stack)


def connect(sentinel):
    dsn = f"redis://{USER}:{PASSWORD}@{sentinel.address}/jobs?sentinel={SERVICE}&read_timeout=0.5"
    return open_transport(dsn, SERIALIZER, options={"auth": ["finder", "secret"]})


def cut_replica_off(pair):
    pair.between.target = pair.replica.secure_port  # it never syncs
    pair.between.cut()
    wait_until(lambda: pair.primary.info()["connected_slaves"] == "0", "the replica to leave")


async def test_no_send_is_confirmed_that_a_promotable_replica_lacks(watched):
    pair, sentinel = watched.pair, watched.add_sentinel(down_after=60)
    async with connect(sentinel) as early:
        await early.send(Note(0))
        cut_replica_off(pair)
        async with connect(sentinel) as late:  # it has never seen the replica
            for transport in early, early, late:
                with pytest.raises(TransportError, match=f"{pair.replica.address} .* promote it"):
                    await transport.send(Note(1))
        pair.between.target = pair.primary.port
        pair.replica.wait_following(pair.primary)
        pair.between.delay = 0.05
        await early.send(Note(2))
        assert pair.replica.call("XLEN", "jobs") == pair.primary.call("XLEN", "jobs")


@pytest.mark.parametrize("why", ["dead", "never to be promoted"])
async def test_sends_go_on_without_a_replica_that_cannot_be_promoted(watched, why):
    pair = watched.pair
    if why != "dead":
        pair.replica.call("CONFIG", "SET", "replica-priority", 0)
    async with connect(watched.add_sentinel(down_after=60)) as transport:
        await transport.send(Note(0))
        pair.replica.kill() if why == "dead" else cut_replica_off(pair)
        await transport.send(Note(1))
    assert pair.primary.call("XLEN", "jobs") == 2


@pytest.mark.parametrize(("priority", "is_safe"), [(100, True), (101, False)])
async def test_one_replica_is_enough_if_the_sentinels_would_choose_it(
    watched, tmp_path, priority, is_safe
):
    pair = watched.pair
    other = RedisServer(new_folder(tmp_path), arguments=["--replica-priority", str(priority)])
    watched.stack.enter_context(other).follow(pair.primary)
    async with connect(watched.add_sentinel(replicas=2, down_after=60)) as transport:
        pair.between.delay = 3600
        with ExitStack() as outcome:
            if not is_safe:
                outcome.enter_context(pytest.raises(TransportError, match="could promote it"))
            await transport.send(Note(1))
    assert other.call("XLEN", "jobs") == 1


async def test_a_primary_on_the_small_side_of_a_split_confirms_nothing(watched):
    """To this side, the replica and the other sentinels look dead. They may be failing over."""
    ours, *theirs = (watched.add_sentinel(down_after=60) for _ in range(3))
    wait_until(lambda: ours.healthy("SENTINELS") == 2, "the sentinels to meet")
    async with connect(ours) as transport:
        await transport.send(Note(0))
        for each in *theirs, watched.pair.replica:
            each.kill()
        with pytest.raises(TransportError, match="cut off from the other sentinels"):
            await transport.send(Note(1))
