"""Seeded mixes of keys, failures, timeouts, concurrency, batches and recycles.

Set WORKER_SEEDS for a longer search.
"""

import logging
import os
import random
from collections import Counter

import anyio
import pytest
import trio
import trio.testing

from nexus_trio import LifecycleThresholds, RetryAfter, RetryPolicy, Worker
from tests.support.messages import Order, Refund
from tests.support.workers import left, parked, send, started


async def history(dice, loop):
    retry = RetryPolicy(max_retries=dice.choice([2, 3]), delay=dice.choice([0, 0.5]), jitter=0)
    worker = Worker({"a": "memory://", "b": "memory://"}, loop=loop, retry=retry)
    keyed_by = dice.choice([{"broker"}, {"handler"}, {"broker", "handler"}])
    keys = [None, *"uvwxyz"][: dice.randint(1, 7)]
    messages = [
        dice.choice([Order, Refund])(id, dice.choice(keys)) for id in range(dice.randint(1, 40))
    ]
    # Each key goes to one endpoint, since two queues have no common order.
    home = {key: dice.choice("ab") for key in keys}
    doomed = {m: dice.choice(["raise", "hang"]) for m in messages if dice.random() < 0.06}
    mishaps = {
        m: dice.choices(["raise", "hang", "later"], k=dice.choice([0, 0, 0, 1, 2]))
        for m in messages
    }
    done, busy, overlaps = [], Counter(), []

    async def handle(batch):
        its_keys = {m.customer for m in batch} - {None}
        overlaps.extend(key for key in its_keys if busy[key])
        busy.update(its_keys)
        try:
            await anyio.sleep(dice.choice([0, 0, 0.1, 1]))
            for m in batch:
                match doomed.get(m) or (mishaps[m] and mishaps[m].pop()):
                    case "raise":
                        raise OSError
                    case "later":
                        raise RetryAfter(dice.choice([0, 1]))
                    case "hang":
                        await anyio.sleep_forever()
            done.extend(batch)
        finally:
            busy.subtract(its_keys)

    for cls in (Order, Refund):

        async def one(message: cls):
            await handle([message])

        async def many(batch: list[cls]):
            await handle(batch)

        size = dice.choice([None, None, 1, 3, 10])
        worker.handler(
            concurrency=dice.choice([1, 2, 8]),
            key=(lambda m: m.customer) if "handler" in keyed_by else None,
            timeout=dice.choice([1.5, 4]),
            rate_limit=dice.choice([None, None, 5]),
            batch_size=size,
            batch_wait=dice.choice([0, 0.1, 3]),
        )(many if size else one)

    for m in messages:
        await send(worker, [m], home[m.customer], key=m.customer if "broker" in keyed_by else None)

    async def settled():
        return len(done) + sum([len(await parked(worker, name)) for name in "ab"])

    for _ in range(dice.randint(0, 4)):
        limit, before = dice.randint(1, 15), await settled()
        match dice.choice(["message_limit", "failure_limit", "time_limit", "shutdown"]):
            case "shutdown":
                async with started(worker) as running:
                    await trio.sleep(dice.random() * 3)
                    running.shutdown(dice.choice([0, 0.5]))
            case kind:
                await worker.run(thresholds=LifecycleThresholds(**{kind: limit}), until_empty=True)
                if kind == "message_limit":
                    assert await settled() == min(before + limit, len(messages))
    await worker.run(until_empty=True)

    assert not overlaps
    assert Counter(done) == Counter(m for m in messages if m not in doomed)
    for key in keys[1:]:
        ids = [m.id for m in done if m.customer == key]
        assert ids == sorted(ids)
    for name in "ab":
        count = sum(home[m.customer] == name for m in doomed)
        assert await left(worker, name) == ({"failed": count} if count else {})
        assert all(m.attempts == retry.max_retries + 1 for m in await parked(worker, name))


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKER_SEEDS", 60))))
def test_nothing_is_lost_repeated_reordered_or_stuck(loop, seed, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr(trio._core._run, "_r", random.Random(seed))

    async def main():
        with trio.fail_after(3000):
            await history(random.Random(seed), loop)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
