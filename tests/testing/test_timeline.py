import trio

from nexus_trio import open_actor_system
from nexus_trio.testing import record_timeline


async def clerk(ctx):
    async for seconds in ctx:
        await trio.sleep(seconds)  # a negative one raises


async def test_a_bare_system_shows_depths_restarts_the_deadline_and_cancellation(autojump_clock):
    with record_timeline() as timeline:
        async with open_actor_system() as system:
            ref = system.spawn(clerk, name="clerk")
            for seconds in (1, -1, 100, 1):
                ref.offer(seconds)
            await trio.sleep(10)
            system.shutdown(5)
    assert [moment.kind for moment in timeline.moments] == [
        *("started", "took", "handled", "took", "failed", "crashed", "restarted", "took"),
        *("shutdown", "deadline", "unfinished", "cancelled", "stopped"),
    ]
    assert [(work.outcome, work.end) for work in timeline.work] == [
        ("handled", 1),
        ("failed", 1),
        ("unfinished", 15),
    ]
    assert [depth for _, depth in timeline.depths["/user/clerk"]] == [3, 2, 1, 0]
    assert "0.000 s  /user/clerk  took 1  [mailbox 3]" in str(timeline)


async def test_labels_hold_no_memory_address(autojump_clock):
    async def reader(ctx):
        async for _ in ctx:
            pass

    with record_timeline() as timeline:
        async with open_actor_system() as system:
            await system.spawn(reader).tell(object())
    assert [work.label for work in timeline.work] == ["<object object>"]
