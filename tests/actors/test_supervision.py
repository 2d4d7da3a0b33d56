# ruff: noqa: PT012 (the error comes out of a whole `async with` block)
import pytest
import trio

from nexus_trio import (
    ActorFailed,
    ActorRestarted,
    ActorStarted,
    ActorStopped,
    Backoff,
    Directive,
    Supervision,
    open_actor_system,
)
from tests.actors.kit import collect, send

STEADY = Supervision(backoff=Backoff(delay=1, jitter=0))
ESCALATE = Supervision(decide=lambda _: Directive.ESCALATE)


async def test_a_restart_keeps_the_ref_and_the_mailbox_and_is_announced(autojump_clock):
    seen, events, error = [], [], KeyError()
    async with open_actor_system(events.append) as system:
        ref = system.spawn(collect, seen, name="a", supervision=STEADY)
        ref.offer(error)
        ref.offer(1)
    assert (seen, system.dead_letters.recent, trio.current_time()) == ([1], [error], 1)
    assert events == [
        ActorStarted("/user/a"),
        ActorFailed("/user/a", error),
        ActorRestarted("/user/a", 1),
        ActorStopped("/user/a"),
    ]


async def test_past_the_budget_the_bare_failure_leaves_the_block(autojump_clock):
    starts = []

    async def broken(ctx):
        starts.append(trio.current_time())
        raise KeyError

    with pytest.raises(KeyError, match="used up its restarts"):
        async with open_actor_system() as system:
            system.spawn(broken, supervision=STEADY)
            await trio.sleep(99)
    assert starts == [0, 1, 3, 7]


async def test_old_failures_leave_the_window(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [])
        for _ in range(9):
            ref.offer(KeyError())
            await trio.sleep(21)
    assert ref.statistics().restarts == 9


async def test_decide_gets_the_bare_exception_and_may_stop_the_actor(autojump_clock, caplog):
    asked, error = [], KeyError("sku")

    async def nested(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, ctx, [])

    async with open_actor_system() as system:
        ref = system.spawn(
            nested, supervision=Supervision(decide=lambda e: asked.append(e) or Directive.STOP)
        )
        ref.offer(error)
        ref.offer(1)
        await ref.wait_stopped()
    assert (asked, system.dead_letters.recent) == ([error], [error, 1])
    assert "it stops: KeyError" in caplog.text


async def test_an_escalation_restarts_all_and_leaves_their_messages_unfinished(autojump_clock):
    children = []

    async def parent(ctx):
        children.extend(
            ctx.spawn(collect, [], n, name=str(n), supervision=ESCALATE) for n in (1, 5)
        )
        await collect(ctx, [], 5)

    async with open_actor_system() as system:
        ref = system.spawn(parent)
        await trio.sleep(1)
        items = [send(children[0], KeyError()), send(children[1], 1), send(ref, 1)]
        await trio.sleep(2)
        assert [c.statistics().state for c in children] == ["stopped"] * 2 + ["running"] * 2
    assert [p.outcomes for p in items] == [["KeyError"], ["unfinished"], ["unfinished"]]


async def bad_clean_up(ctx):
    try:
        await collect(ctx, [])
    except trio.Cancelled:
        raise OSError from None


async def test_a_childs_bad_clean_up_does_not_excuse_the_parents_failure(autojump_clock):
    async def parent(ctx):
        ctx.spawn(bad_clean_up)
        await collect(ctx, [], 1)

    async with open_actor_system() as system:
        item = send(system.spawn(parent), KeyError())
    assert item.outcomes == ["ExceptionGroup"]


async def test_failures_on_broker_messages_need_no_budget_or_backoff(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [])
        items = [send(ref, KeyError()) for _ in range(20)]
    assert [p.outcomes for p in items] == [["KeyError"]] * 20
    assert (trio.current_time(), system.dead_letters.total) == (0, 0)


async def test_several_failures_leave_the_block_as_a_group(autojump_clock):
    with pytest.RaisesGroup(KeyError, OSError, flatten_subgroups=True):
        async with open_actor_system() as system:
            system.spawn(bad_clean_up)
            system.spawn(collect, [], 1, supervision=ESCALATE).offer(KeyError())
            await trio.sleep(9)


async def test_background_tasks_end_with_the_run_and_their_errors_fail_it(autojump_clock):
    async def bomb():
        await trio.sleep(5)
        raise KeyError

    async def actor(ctx):
        ctx.nursery.start_soon(bomb)
        await collect(ctx, [])

    async with open_actor_system() as system:
        ref = system.spawn(actor)
        await trio.sleep(6)
    assert (ref.statistics().restarts, trio.current_time()) == (1, 6)


async def test_a_listeners_errors_are_logged_and_change_nothing(autojump_clock, caplog):
    seen = []
    async with open_actor_system(lambda _: 1 / 0) as system:
        for n in range(8):
            system.spawn(collect, seen).offer(n)
    assert sorted(seen) == list(range(8))
    assert "ZeroDivisionError" in caplog.text
    assert "6 more errors in event listeners" in caplog.text
