import pytest
import trio

from nexus_trio import (
    AskError,
    DeadlockError,
    EnqueueResult,
    Mailbox,
    Overflow,
    Supervision,
    open_actor_system,
)
from nexus_trio.actors.ref import inbox_of
from tests.actors.kit import Recorded, collect, send


async def test_tell_waits_for_room_and_keeps_order(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        ref = system.spawn(collect, seen, 1, mailbox=Mailbox(1))
        for n in range(5):
            await ref.tell(n or None)
        assert trio.current_time() == 3
    assert seen == [None, 1, 2, 3, 4]


async def test_a_cancelled_tell_sends_nothing(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        ref = system.spawn(collect, seen, 10, mailbox=Mailbox(1))
        with trio.move_on_after(1):
            for n in range(3):
                await ref.tell(n)
    assert (seen, system.dead_letters.total) == ([0, 1], 0)


@pytest.mark.parametrize(
    ("overflow", "result", "dead"),
    [
        (Overflow.BACKPRESSURE, EnqueueResult.BACKPRESSURED, []),
        (Overflow.DROP, EnqueueResult.DROPPED, [2]),
    ],
)
async def test_offer_never_waits(autojump_clock, overflow, result, dead):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [], mailbox=Mailbox(1, overflow))
        assert (ref.offer(1), ref.offer(2)) == (EnqueueResult.ACCEPTED, result)
        assert inbox_of(ref).deliver(Recorded("stays with its receiver")) is result
    assert system.dead_letters.recent == dead


async def test_a_dropping_mailbox_drops_tells_and_refuses_asks(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [], mailbox=Mailbox(1, Overflow.DROP))
        await ref.tell(1)
        await ref.tell(2)
        with pytest.raises(AskError, match="full mailbox"):
            await ref.ask(3)
    assert system.dead_letters.recent == [2, 3]


async def test_messages_to_a_stopped_actor_are_dead_letters_and_only_the_last_are_kept(
    autojump_clock,
):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [])
        ref.stop()
        await ref.wait_stopped()
        await system.dead_letters.tell(0)
        for n in range(1, 298):
            await ref.tell(n)
        assert ref.offer(298) is EnqueueResult.DROPPED
        with pytest.raises(AskError, match="stopped"):
            await ref.ask(299)
    assert (system.dead_letters.total, system.dead_letters.recent) == (300, list(range(200, 300)))


async def double(ctx):
    async for n in ctx:
        await trio.sleep(1)
        ctx.reply(n * 2)


async def relay(ctx, target):
    async for _ in ctx:
        await ctx.forward(target)


async def test_ask_returns_the_reply_within_the_callers_time_limit(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(double)
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.5):
            await ref.ask(1)
        assert await ref.ask(2) == 4
        await ref.tell(5)
    assert system.dead_letters.recent == [10]  # a reply that nobody asked for


async def test_ask_raises_if_the_actor_moves_on_or_fails(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [])
        with pytest.raises(AskError, match="moved on"):
            await ref.ask(1)
        with pytest.raises(AskError, match="failed") as caught:
            await ref.ask(error := KeyError())
        assert caught.value.__cause__ is error


async def test_forward_passes_on_the_reply_address_and_the_outcome(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(relay, target := system.spawn(double))
        assert await ref.ask(2) == 4
        item = send(ref, 1)
        await trio.sleep(0.5)
        assert item.outcomes == []
        target.stop()
        late = send(ref, 2)
    assert (item.outcomes, late.outcomes) == (["handled"], ["undelivered"])


@pytest.mark.parametrize(("verb", "outcome"), [("tell", "handled"), ("ask", "AskError")])
async def test_ask_extends_the_outcome_downstream_and_tell_does_not(autojump_clock, verb, outcome):
    async def front(ctx, target):
        async for message in ctx:
            await getattr(target, verb)(message)

    async with open_actor_system() as system:
        item = send(system.spawn(front, system.spawn(collect, [])), KeyError())
    assert item.outcomes == [outcome]


async def test_fail_fails_the_message_without_a_restart(autojump_clock):
    async def picky(ctx):
        async for n in ctx:
            if n:
                ctx.fail(KeyError())
                with pytest.raises(RuntimeError, match="message in hand"):
                    ctx.reply(n)

    async with open_actor_system() as system:
        ref = system.spawn(picky)
        bad, good = send(ref, 1), send(ref, 0)
        ref.offer(2)
    assert (bad.outcomes, good.outcomes) == (["KeyError"], ["handled"])
    assert (ref.statistics().restarts, system.dead_letters.recent) == (0, [2])


@pytest.mark.parametrize(
    "wait", [lambda me: me.ask(1), lambda me: me.tell(1), lambda me: me.wait_stopped()]
)
async def test_waiting_on_oneself_is_an_error_and_no_deadlock(autojump_clock, wait):
    async def selfish(ctx):
        async for _ in ctx:
            ctx.self.offer("fills the mailbox")
            with pytest.raises(DeadlockError):
                await wait(ctx.self)
            ctx.reply("told off")
            ctx.stop()

    with trio.fail_after(1):
        async with open_actor_system() as system:
            assert await system.spawn(selfish, mailbox=Mailbox(1)).ask(0) == "told off"


async def test_ref_stop_drains_a_full_mailbox_and_its_waiting_senders(autojump_clock):
    seen = []
    async with open_actor_system() as system, trio.open_nursery() as nursery:
        ref = system.spawn(collect, seen, 1, mailbox=Mailbox(1))
        await ref.tell(0)
        await ref.tell(1)
        nursery.start_soon(ref.tell, 2)
        await trio.sleep(0.5)
        ref.stop()
        await ref.wait_stopped()
        assert seen == [0, 1, 2]


async def test_ctx_stop_ends_the_loop_after_this_message(autojump_clock):
    async def once(ctx):
        async for _ in ctx:
            ctx.stop()

    async with open_actor_system() as system:
        ref = system.spawn(once)
        first, second = send(ref, 1), send(ref, 2)
        ref.offer(3)
        await ref.wait_stopped()
    assert (first.outcomes, second.outcomes, system.dead_letters.recent) == (
        ["handled"],
        ["undelivered"],
        [3],
    )


async def test_an_actor_that_never_waits_lets_others_run(autojump_clock):
    async def spin(ctx):
        async for n in ctx:
            await ctx.self.tell(n + 1)

    async with open_actor_system() as system:
        ref = system.spawn(spin)
        ref.offer(0)
        for _ in range(5):
            await trio.lowlevel.checkpoint()
    assert system.dead_letters.recent[0] > 100


async def test_an_actor_cannot_wait_for_its_own_end_while_other_tasks_read(autojump_clock):
    async def actor(ctx):
        ctx.nursery.start_soon(collect, ctx, [])
        await trio.sleep(1)
        await ctx.self.wait_stopped()

    async def run():
        async with open_actor_system() as system:
            system.spawn(actor, supervision=Supervision(max_restarts=0))
            await trio.sleep(2)

    with trio.fail_after(5), pytest.raises(DeadlockError):
        await run()
