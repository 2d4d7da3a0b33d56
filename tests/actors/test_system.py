# ruff: noqa: PT012 (the error comes out of a whole `async with` block)
import pytest
import trio

from nexus_trio import (
    ActorStatistics,
    ActorStopped,
    ConfigurationError,
    Directive,
    Mailbox,
    open_actor_system,
)
from tests.actors.kit import collect, send


async def test_a_name_is_free_again_once_its_actor_has_stopped(autojump_clock):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [], name="a")
        with pytest.raises(ConfigurationError, match="already has"):
            system.spawn(collect, [], name="a")
        ref.stop()
        await ref.wait_stopped()
        assert system.spawn(collect, [], name="a").path == "/user/a"
    with pytest.raises(RuntimeError, match="has stopped"):
        system.spawn(collect, [])


@pytest.mark.parametrize(
    "option", [{"name": ""}, {"name": "a/b"}, {"mailbox": 8}, {"supervision": Directive.STOP}]
)
async def test_a_wrong_spawn_option_is_named(autojump_clock, option):
    async with open_actor_system() as system:
        with pytest.raises(ConfigurationError, match=next(iter(option))):
            system.spawn(collect, [], **option)


async def test_the_tree_is_a_snapshot_that_prints(autojump_clock):
    async def parent(ctx):
        ctx.spawn(collect, [], name="child")
        await collect(ctx, [], 5)

    async with open_actor_system() as system:
        ref = system.spawn(parent, name="orders", mailbox=Mailbox(8))
        for n in range(3):
            ref.offer(n)
        await trio.sleep(1)
        tree, figures = system.tree(), ref.statistics()
    assert figures == ActorStatistics("/user/orders", "running", 2, 8, 1, 0)
    assert [a.path for a in tree] == ["/user", "/user/orders", "/user/orders/child"]
    assert str(tree).splitlines() == [
        "/user",
        "└── orders  running, mailbox 2/8, restarts 0",
        "    └── child  running, mailbox 0/1024, restarts 0",
    ]


async def test_intake_is_told_at_once_and_a_pipeline_drains_in_reverse_order(autojump_clock):
    seen, log = [], []

    async def stage(ctx, target):
        async for n in ctx:
            await trio.sleep(100)
            await target.tell(n)

    async with open_actor_system(log.append) as system:
        ref = system.spawn(collect, seen, name="c")
        for name in "ba":
            ref = system.spawn(stage, ref, name=name)
        for n in range(3):
            ref.offer(n)
        with system.on_shutdown(lambda: log.append("intake")):
            system.shutdown(1000, reason="enough")
            assert log == ["intake"]
        await system.wait_stopped()
        assert (seen, system.shutdown_reason) == ([0, 1, 2], "enough")
    assert log[-3:] == [ActorStopped(f"/user/{name}") for name in "abc"]


async def test_a_parent_drains_then_its_children_stop_then_its_loop_ends(autojump_clock):
    log = []

    async def child(ctx, parent):
        async for _ in ctx:
            await trio.sleep(1)
            await parent.tell("result")
        log.append("child ends")

    async def parent(ctx):
        worker = ctx.spawn(child, ctx.self)
        async for message in ctx:
            log.append(message)
            if message == "job":
                await worker.tell(message)
        log.append("parent ends")

    async with open_actor_system() as system:
        system.spawn(parent).offer("job")
    assert (log[0], sorted(log[1:3]), log[3:]) == ("job", ["child ends", "result"], ["parent ends"])


async def test_the_nearest_deadline_cuts_off_the_actors_but_not_the_block(autojump_clock, caplog):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [], 99)
        running, waiting = send(ref, 1), send(ref, 2)
        ref.offer(3)
        for timeout in (10, 3, 50):
            system.shutdown(timeout)
        await system.wait_stopped()
        await trio.sleep(100)
    assert trio.current_time() == 103
    assert (running.outcomes, waiting.outcomes, system.dead_letters.recent) == (
        ["unfinished"],
        ["undelivered"],
        [3],
    )
    assert "cut off 1 actor(s) and 1 message(s) in hand, with 2 more" in caplog.text


async def test_an_actor_cut_off_in_its_backoff_is_counted(autojump_clock, caplog):
    async with open_actor_system() as system:
        ref = system.spawn(collect, [])
        ref.offer(KeyError())
        ref.offer(1)
        system.shutdown(0.01)
    assert "cut off 1 actor(s)" in caplog.text


async def test_wait_stopped_waits_for_a_shielded_flush(autojump_clock):
    async def flusher(ctx):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(2)

    async with open_actor_system() as system:
        system.spawn(flusher)
        system.shutdown()
        await system.wait_stopped()
        assert trio.current_time() == 12


async def test_leaving_the_block_sets_no_deadline(autojump_clock):
    seen = []
    async with open_actor_system() as system:
        system.spawn(collect, seen, 86_400).offer(1)
    assert (seen, system.shutdown_reason) == ([1], "the block was left")


@pytest.mark.parametrize("error", [KeyError, trio.TooSlowError])
async def test_an_error_or_outer_cancellation_skips_the_drain(autojump_clock, error):
    with pytest.raises(error), trio.fail_after(2):
        async with open_actor_system() as system:
            item = send(system.spawn(collect, [], 99), 1)
            await trio.sleep(1)
            if error is KeyError:
                raise KeyError
    assert item.outcomes == ["unfinished"]
    assert trio.current_time() <= 2
