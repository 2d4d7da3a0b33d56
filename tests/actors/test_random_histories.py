import random
from collections import Counter

import pytest
import trio

from nexus_trio import (
    ActorStarted,
    ActorStopped,
    Directive,
    EnqueueResult,
    Mailbox,
    Overflow,
    Supervision,
    open_actor_system,
)
from nexus_trio._util.backoff import chance
from nexus_trio.actors.ref import inbox_of
from tests.actors.kit import Recorded


class Boom(Exception):
    pass


def live_tasks(task):
    return 1 + sum(live_tasks(t) for n in task.child_nurseries for t in n.child_tasks)


class History:
    """A random tree of actors that work, forward, fail, stop and leave their loops."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.refs, self.items = [], []

    async def pause(self):
        await trio.sleep(self.random.choice([0, 0, 0.1, 1]))

    def spawn(self, where, depth):
        pick = self.random.choice
        directive = pick([Directive.RESTART] * 4 + list(Directive))
        self.refs.append(
            where.spawn(
                self.actor,
                depth,
                mailbox=Mailbox(pick([1, 2, 50]), pick(list(Overflow))),
                supervision=Supervision(decide=lambda _: directive),
            )
        )

    async def actor(self, ctx, depth):
        for _ in range(self.random.randrange(depth + 1)):
            self.spawn(ctx, depth - 1)
        async with trio.open_nursery() as nursery:
            for _ in range(self.random.randrange(3)):
                nursery.start_soon(self.loop, ctx)
            await self.loop(ctx)

    async def loop(self, ctx):
        await self.pause()
        with trio.move_on_after(self.random.choice([0.5, 2, 1e9, 1e9, 1e9])):
            async for _ in self.random.choice([ctx, ctx.batches(3, 1)]):
                await self.pause()
                match self.random.randrange(20):
                    case 0:
                        raise Boom
                    case 1:
                        ctx.fail(Boom())
                    case 2:
                        ctx.stop()
                    case 3:
                        break
                    case 4 | 5 | 6:
                        # Only to younger actors: a cycle of full mailboxes is a real deadlock.
                        if younger := self.refs[self.refs.index(ctx.self) + 1 :]:
                            with trio.move_on_after(3):
                                await ctx.forward(self.random.choice(younger))

    async def drive(self, system):
        for _ in range(3):
            self.spawn(system, 2)
        for n in range(40):
            ref = self.random.choice(self.refs)
            item = Recorded(n, broker=self.random.random() < 0.3)
            if inbox_of(ref).deliver(item) is EnqueueResult.ACCEPTED:
                self.items.append(item)
            match self.random.randrange(80):
                case 0 | 1:
                    ref.stop()
                case 2:
                    system.shutdown(self.random.choice([0, 0.5, 1000]))
                case roll if roll < 30:
                    await self.pause()


@pytest.mark.parametrize("seed", range(150))
async def test_every_message_ends_exactly_once_and_nothing_hangs_or_is_left(
    autojump_clock, monkeypatch, seed
):
    monkeypatch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr("trio._core._run._r", random.Random(seed))
    chance.set(random.Random(seed))
    history, events = History(seed), []
    tasks = live_tasks(trio.lowlevel.current_root_task())
    with trio.fail_after(500):
        try:
            async with open_actor_system(events.append) as system:
                await history.drive(system)
        except* Boom:
            pass

    dead = Counter(system.dead_letters.recent)
    for item in history.items:
        if item.kept:
            assert (len(item.outcomes), dead[item.message]) == (1, 0)
        else:
            assert len(item.outcomes) <= 1
            assert item.outcomes.count("handled") + dead[item.message] == 1
    kinds = Counter(map(type, events))
    assert kinds[ActorStarted] == kinds[ActorStopped] == len(history.refs)
    assert live_tasks(trio.lowlevel.current_root_task()) == tasks
