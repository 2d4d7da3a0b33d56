import pytest
import trio

from nexus_trio import AskError, open_actor_system
from nexus_trio.actors.ref import inbox_of
from tests.actors.kit import Recorded, collect, send


async def batcher(ctx, seen, size=3, seconds=0):
    async for batch in ctx.batches(size, 10):
        seen.append((trio.current_time(), batch))
        await trio.sleep(seconds)


async def test_a_batch_comes_when_full_overdue_flushed_or_stopped(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        ref = system.spawn(batcher, seen)
        for n in range(4):
            ref.offer(n)
        await trio.sleep(20)
        send(ref, 4)
        inbox_of(ref).flush()
        await trio.sleep(1)
        ref.offer(5)
        await trio.sleep(1)
        ref.stop()
    assert seen == [(0, [0, 1, 2]), (10, [3]), (20, [4]), (22, [5])]


async def test_a_shutdown_flushes_a_batch_before_its_actors_turn(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        system.spawn(batcher, seen).offer(1)
        system.spawn(collect, [], 5).offer(1)
        await trio.sleep(1)
    assert seen == [(1, [1])]


async def test_several_loops_fill_their_batches_in_turn(autojump_clock):
    seen = []

    async def pool(ctx):
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(batcher, ctx, seen, 2, 50)

    async with open_actor_system() as system:
        ref = system.spawn(pool)
        for n in range(4):
            await trio.sleep(1)
            ref.offer(n)
        assert inbox_of(ref).slots == 6
    assert seen == [(2, [0, 1]), (4, [2, 3])]


async def test_a_batch_fails_as_a_whole(autojump_clock):
    async def broken(ctx):
        async for _ in ctx.batches(2, 1):
            raise KeyError

    async with open_actor_system() as system:
        ref = system.spawn(broken)
        items = [send(ref, n) for n in range(2)]
    assert [p.outcomes for p in items] == [["KeyError"]] * 2


@pytest.mark.parametrize("already_waiting", [False, True])
async def test_a_batch_cancelled_while_gathering_loses_nothing(autojump_clock, already_waiting):
    seen = []

    async def impatient(ctx):
        with trio.move_on_after(2):
            await batcher(ctx, [], 9)

    async def actor(ctx):
        ctx.nursery.start_soon(impatient, ctx)
        await trio.sleep(1 if already_waiting else 3)
        await collect(ctx, seen)

    with trio.fail_after(60):
        async with open_actor_system() as system:
            ref = system.spawn(actor)
            ref.offer(1)
            item = send(ref, 2)
            ref.offer(3)
            await trio.sleep(4)
    assert (seen, item.outcomes, system.dead_letters.total) == ([1, 3], ["unfinished"], 0)


async def test_a_message_is_handled_only_when_the_loop_comes_round(autojump_clock):
    async with open_actor_system() as system:
        item = send(system.spawn(collect, [], 2), 1)
        await trio.sleep(1)
        assert item.outcomes == []
        await trio.sleep(2)
        assert item.outcomes == ["handled"]


async def leave(ctx):
    async for _ in ctx:
        await trio.sleep(1)
        break


async def time_out(ctx):
    with trio.move_on_after(1):
        await collect(ctx, [], 5)


@pytest.mark.parametrize("quit", [leave, time_out])
@pytest.mark.parametrize("reads_on", [False, True])
async def test_leaving_or_cancelling_the_loop_fails_the_message(autojump_clock, quit, reads_on):
    async def actor(ctx):
        await quit(ctx)
        if reads_on:
            await collect(ctx, [])

    async with open_actor_system() as system:
        item = send(system.spawn(actor), 1)
        system.spawn(actor).offer(2)
        await trio.sleep(2)
        assert (item.outcomes, system.dead_letters.recent) == (["AbandonedError"], [2])


@pytest.mark.parametrize("quit", [leave, time_out])
async def test_a_task_that_ends_with_a_message_in_hand_fails_it_at_once(autojump_clock, quit):
    async def actor(ctx):
        ctx.nursery.start_soon(quit, ctx)
        await trio.sleep(0.5)
        await collect(ctx, [])

    with trio.fail_after(2):
        async with open_actor_system() as system:
            with pytest.raises(AskError, match="left its loop"):
                await system.spawn(actor).ask(1)


@pytest.mark.parametrize("quit", [leave, time_out])
async def test_a_loop_that_is_left_does_not_hold_up_the_stop(autojump_clock, quit):
    async def later(ctx):
        await trio.sleep(0.5)
        await collect(ctx, [])

    async def actor(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(later, ctx)
            await quit(ctx)

    with trio.fail_after(2):
        async with open_actor_system() as system:
            item = send(system.spawn(actor), 1)
    assert item.outcomes == ["AbandonedError"]


async def test_a_loop_that_raises_keeps_its_error_through_a_slow_clean_up(autojump_clock):
    async def actor(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, ctx, [])
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)

    async with open_actor_system() as system:
        item = send(system.spawn(actor), KeyError())
    assert item.outcomes == ["KeyError"]


async def test_a_message_that_was_taken_back_is_skipped(autojump_clock):
    seen, item = [], Recorded(1)
    item.start = lambda item: False
    async with open_actor_system() as system:
        ref = system.spawn(collect, seen)
        inbox_of(ref).deliver(item)
        ref.offer(2)
    assert (seen, item.outcomes) == ([2], [])


async def test_loops_cancelled_with_their_nursery_fail_when_the_actor_reads_on(autojump_clock):
    async def actor(ctx):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(collect, ctx, [], 5)
            await trio.sleep(1)
            nursery.cancel_scope.cancel()
        await collect(ctx, [])

    async with open_actor_system() as system:
        ref = system.spawn(actor)
        items = [send(ref, n) for n in range(2)]
        await trio.sleep(2)
        assert [p.outcomes for p in items] == [["AbandonedError"]] * 2
        assert inbox_of(ref).slots == 1
