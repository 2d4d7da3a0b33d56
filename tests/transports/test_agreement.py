"""memory:// stands in for SQLite in users' tests, so both must tell the same story."""

import random
import time

import pytest
import trio

from nexus_trio import Failure
from nexus_trio.transports.sqlite import clock
from tests.support.brokers import PLENTY, Memory, Note, Sqlite, numbers

ACTIONS = ["send", "get"] * 3 + ["ack", "reject", "release", "renew", "record", "requeue", "sleep"]


async def story(broker, seed, now):
    rng, told, held = random.Random(seed), [], ([], [])
    async with broker.open() as first, broker.open() as second:
        for step in range(150):
            who, action = rng.randrange(2), rng.choice(ACTIONS)
            transport, mine = (first, second)[who], held[who]
            some = rng.sample(mine, min(len(mine), rng.randint(1, 4)))
            if action == "send":
                batch = [Note(step * 10 + n) for n in range(rng.randint(1, 4))]
                await transport.send_many(
                    batch, key=lambda _: rng.choice([None, "a", "b"]), delay=rng.choice([0, 0, 8])
                )
            elif action == "record" and some:
                await transport.record_attempts({some[0]: step})
            elif action == "requeue":
                told.append(numbers(await transport.list_failed()))
                told.append(await transport.requeue_failed(None))
            elif action in ("ack", "reject", "release", "renew"):
                items = [Failure(d, "no") for d in some] if action == "reject" else some
                told.append((action, numbers(await getattr(transport, action)(items))))
            elif action in ("get", "sleep"):
                if action == "sleep":  # the fetch that follows makes both act on the time
                    await trio.sleep(16)
                    now[0] += 16
                got = await transport.get(rng.randint(1, 9), rng.choice([50, PLENTY]))
                told.append([(d.body, d.key, d.attempts, d.suspect) for d in got])
                mine[:] = [*mine[-6:], *got]
            told.append(await transport.statistics())
    return told


@pytest.mark.parametrize("seed", range(10))
async def test_memory_and_sqlite_agree(autojump_clock, tmp_path, monkeypatch, seed):
    now = [float(int(time.time()) + 3600)]  # ahead of the clock that SQLite's triggers read
    monkeypatch.setattr(clock, "wall", lambda: now[0])
    monkeypatch.setattr(clock, "uptime", lambda: now[0])
    assert await story(Sqlite(tmp_path), seed, now) == await story(Memory(tmp_path), seed, now)
