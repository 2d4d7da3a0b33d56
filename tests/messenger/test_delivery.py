"""From the broker to a target, and the ack back."""

import pytest
import trio

from nexus_trio import (
    AckPolicy,
    ActorRestarted,
    ConfigurationError,
    EnqueueResult,
    Envelope,
    Mailbox,
    MapMessageRouter,
    MessageConsumed,
    MessageDeadLettered,
    MessageRejected,
    MessagesProcessed,
    Outgoing,
    Overflow,
    ReceiverActorConfig,
    RetryPolicy,
    Route,
    TargetStoppedError,
    UnknownMessage,
    UnrecoverableError,
    UnroutablePolicy,
)
from tests.messenger.rig import Sink, always, counts, open_rig, taking
from tests.support.messages import Order, Refund, orders


class Teller:
    path = "/teller"

    def __init__(self, seconds=0):
        self.seconds, self.told = seconds, []

    async def tell(self, message):
        await trio.sleep(self.seconds)
        self.told.append(message)


class RouteBy:
    def __init__(self, route):
        self.route = route


async def test_a_message_is_acked_only_when_it_is_handled(autojump_clock, queue):
    await queue.send(Order(1))
    own = []
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(taking(5), name="orders"), events=own.append)
        await trio.sleep(4)
        assert await counts(queue) == {"in_flight": 1}
        await rig.idle()
    assert await counts(queue) == {}
    assert own == rig.seen(MessageConsumed) == [MessageConsumed(Order(1), "/user/orders")]
    assert rig.telemetry.outcomes() == ["acked"]
    assert rig.telemetry.counts() == {"messages.consumed": 1}


async def test_on_enqueue_acks_at_once_and_a_failure_is_a_dead_letter(autojump_clock, queue):
    async def handle(order):
        await trio.sleep(5)
        raise ValueError

    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(handle), ack_policy=AckPolicy.ON_ENQUEUE)
        await trio.sleep(1)
        assert await counts(queue) == {}
        await trio.sleep(60)
    assert rig.started == [1]
    assert rig.system.dead_letters.recent == [Order(1)]


@pytest.mark.parametrize(
    ("policy", "with_ref"),
    [(UnroutablePolicy.REJECT, True), (UnroutablePolicy.DEAD_LETTERS, False)],
)
async def test_an_unroutable_message_is_parked(autojump_clock, queue, policy, with_ref):
    await queue.send(Refund(1))
    async with open_rig(queue) as rig:
        dead_letters = rig.system.dead_letters if with_ref else None
        rig.receive(rig.actor(), unroutable_policy=policy, dead_letters=dead_letters)
        await rig.idle()
    (parked,) = await queue.list_failed()
    assert "no route for Refund" in parked.error
    assert rig.system.dead_letters.total == 0
    assert rig.seen(MessageRejected) == [MessageRejected(Refund(1))]
    assert rig.telemetry.outcomes() == ["rejected"]
    assert rig.telemetry.counts() == {"messages.rejected": 1}


async def test_dead_letters_get_the_unroutable_but_not_the_undecodable(autojump_clock, queue):
    await queue.send(Refund(1))
    await queue.publish([Outgoing(b"{}", {"type": "Gone"}), Outgoing(b"{", {"type": "Order"})])
    async with open_rig(queue) as rig:
        dead_letters = rig.system.dead_letters
        rig.receive(rig.actor(), unroutable_policy="dead_letters", dead_letters=dead_letters)
        await rig.idle()
    expected = [Refund(1), UnknownMessage("Gone", b"{}")]
    assert dead_letters.recent == expected
    assert rig.seen(MessageDeadLettered) == [MessageDeadLettered(m) for m in expected]
    assert await counts(queue) == {"failed": 1}
    assert sorted(rig.telemetry.outcomes()) == ["dead_lettered", "dead_lettered", "rejected"]
    assert rig.telemetry.counts() == {"messages.dead_lettered": 2, "messages.rejected": 1}


async def test_dead_letters_may_be_an_empty_collection(autojump_clock, queue):
    class Bin(list):
        path = "/bin"

        async def tell(self, message):
            self.append(message)

    await queue.send(Refund(1))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(), unroutable_policy="dead_letters", dead_letters=(bin := Bin()))
        await rig.idle()
    assert bin == [Refund(1)]


async def test_an_error_in_the_router_parks_only_that_message(autojump_clock, queue):
    await queue.send_many(orders(3))
    async with open_rig(queue) as rig:
        targets = {0: "no target", 2: rig.actor()}
        rig.receive(RouteBy(lambda envelope: targets[envelope.message.id]))
        await rig.idle()
    first, second = await queue.list_failed()
    assert "is no target" in first.error
    assert "KeyError" in second.error
    assert rig.handled == [2]


async def test_a_target_with_only_tell_is_acked_when_that_returns(autojump_clock, queue):
    await queue.send_many(orders(3))
    async with open_rig(queue) as rig:
        rig.receive(teller := Teller(5))
        await trio.sleep(4)
        assert rig.seen(MessageConsumed) == []
        await rig.idle()
    assert teller.told == orders(3)
    assert rig.seen(MessageConsumed) == [MessageConsumed(m, "/teller") for m in orders(3)]


async def test_a_tell_that_is_cut_off_is_handed_back(autojump_clock, queue):
    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(Teller(100))
        await trio.sleep(1)
        rig.system.shutdown(1)
    assert await counts(queue) == {"ready": 1}


@pytest.mark.parametrize("refusal", [EnqueueResult.BACKPRESSURED, EnqueueResult.DROPPED])
async def test_a_refused_message_is_offered_first_after_the_interval(
    autojump_clock, queue, refusal
):
    await queue.send_many(orders(2))
    async with open_rig(queue) as rig:
        rig.receive(sink := Sink([refusal, refusal]), poll_interval=2)
        await trio.sleep(3)
        assert await counts(queue) == {"ready": 1, "in_flight": 1}
        await rig.idle()
    assert sink.offers == [(0, Order(0)), (2, Order(0)), (4, Order(0)), (4, Order(1))]
    assert rig.telemetry.outcomes() == [refusal.value] * 2 + ["acked"] * 2
    assert rig.telemetry.counts() == {f"enqueue.{refusal.value}": 2, "messages.consumed": 2}


async def test_an_error_in_offer_is_a_failed_attempt(autojump_clock, queue):
    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(Sink([OSError()]))
        await rig.idle()
    assert rig.telemetry.outcomes() == ["retried", "acked"]


@pytest.mark.parametrize("policy", AckPolicy)
@pytest.mark.parametrize("overflow", Overflow)
async def test_a_full_mailbox_is_filled_as_soon_as_it_has_room(
    autojump_clock, queue, overflow, policy
):
    await queue.send_many(orders(50))
    async with open_rig(queue) as rig:
        target = rig.actor(taking(0.01), mailbox=Mailbox(1, overflow))
        rig.receive(target, poll_interval=60, ack_policy=policy)
        await rig.idle()
    assert rig.handled == list(range(50))
    assert trio.current_time() == pytest.approx(0.5)
    assert rig.system.dead_letters.total == 0
    refusal = "dropped" if overflow is Overflow.DROP else "backpressured"
    assert rig.telemetry.counts()[f"enqueue.{refusal}"] > 0


async def test_a_stopped_target_is_counted_handed_back_and_escalated(autojump_clock, queue):
    await queue.send_many(orders(3))
    with pytest.raises(TargetStoppedError, match="/user/orders"):  # noqa: PT012
        async with open_rig(queue) as rig:
            target = rig.actor(name="orders")
            target.stop()
            rig.receive(target)
            await trio.sleep_forever()
    assert await counts(queue) == {"ready": 3}
    assert rig.telemetry.counts()["enqueue.dropped"] == 1
    assert rig.telemetry.outcomes() == ["dropped"]


async def test_a_stopped_target_does_not_let_its_key_be_overtaken(autojump_clock, queue):
    await queue.send_many([Refund(0), Order(1)], key="a")
    with pytest.raises(TargetStoppedError):  # noqa: PT012
        async with open_rig(queue) as rig:
            stopped, live = rig.actor(), rig.actor(concurrency=4)
            stopped.stop()
            await trio.sleep(1)
            rig.receive(MapMessageRouter(Route(Refund, stopped), Route(Order, live)))
            await trio.sleep_forever()
    assert rig.started == []
    assert await counts(queue) == {"ready": 2}


async def test_the_router_may_replace_a_target_that_has_stopped(autojump_clock, queue):
    async def quits(ctx):
        await trio.sleep(1)

    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        first, second = rig.system.spawn(quits), rig.actor()
        rig.receive(RouteBy(lambda _: first if first.accepting else second))
        await rig.idle()
    assert rig.handled == [1]


async def test_forward_and_ask_extend_the_ack_downstream_and_tell_does_not(autojump_clock, queue):
    async def back(ctx):
        async for _ in ctx:
            await trio.sleep(10)
            ctx.reply("done")

    async def front(ctx, ref):
        async for order in ctx:
            await (ctx.forward(ref) if order.note == "forward" else getattr(ref, order.note)(order))

    async with open_rig(queue) as rig:
        rig.receive(rig.system.spawn(front, rig.system.spawn(back)))
        for way, expected in [("forward", 1), ("ask", 1), ("tell", 0)]:
            await queue.send(Order(1, note=way))
            await trio.sleep(5)
            assert (await queue.statistics()).in_flight == expected
            await trio.sleep(10)
            assert await counts(queue) == {}


@pytest.mark.parametrize("way", ["forward", "ask"])
@pytest.mark.parametrize(("error", "attempts"), [(ValueError, 4), (UnrecoverableError, 1)])
async def test_a_failure_downstream_fails_the_message(autojump_clock, queue, way, error, attempts):
    async def front(ctx, ref):
        async for order in ctx:
            await (ctx.forward(ref) if way == "forward" else ref.ask(order))

    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(rig.system.spawn(front, rig.actor(always(error("no stock")))))
        await rig.idle()
    (parked,) = await queue.list_failed()
    assert (parked.attempts, len(rig.started)) == (attempts, attempts)
    assert "no stock" in parked.error


async def test_forwarding_to_a_stopped_actor_escalates(autojump_clock, queue):
    async def front(ctx, ref):
        async for _ in ctx:
            await ctx.forward(ref)

    await queue.send(Order(1))
    with pytest.raises(TargetStoppedError, match="/user/back"):  # noqa: PT012
        async with open_rig(queue) as rig:
            (back := rig.actor(name="back")).stop()
            rig.receive(rig.system.spawn(front, back))
            await trio.sleep_forever()
    assert await counts(queue) == {"ready": 1}


async def test_the_listener_hears_once_of_each_acked_or_parked_message(autojump_clock, queue):
    async def handle(order):
        if order.id == 0:
            raise ValueError

    await queue.send_many([*orders(5), Refund(9)])
    await queue.publish([Outgoing(b"{", {"type": "Order"})])
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(handle), listener=(listener := Teller()))
        await rig.idle()
    assert all(isinstance(r, MessagesProcessed) and r.count > 0 for r in listener.told)
    assert sum(report.count for report in listener.told) == 5


async def test_a_message_that_reaches_an_idle_receiver_is_taken_at_once(autojump_clock, queue):
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(), poll_interval=60)
        await trio.sleep(7)
        await queue.send(Order(1))
        await trio.sleep(1)
    assert rig.times == [7]


async def test_a_broker_with_no_news_is_polled_each_interval(autojump_clock, queue):
    queue.wait = trio.sleep
    await queue.send_many(orders(10))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(), poll_interval=2)
        await trio.sleep(5)
    assert rig.times == [0] * 10
    assert [at for at in rig.broker.calls["get"] if at] == [2, 4]


@pytest.mark.parametrize("call", ["get", "wait"])
async def test_a_restart_keeps_leases_acks_and_key_order(autojump_clock, queue, call):
    await queue.send_many(orders(3), key="a")
    async with open_rig(queue) as rig:
        target = rig.actor(taking(40), concurrency=3)
        await trio.sleep(1)
        rig.broker.fail(call, 5)
        rig.broker.fail("ack", 3)
        rig.receive(target)
        await rig.idle()
    assert (rig.started, rig.times) == ([0, 1, 2], pytest.approx([1, 41, 81], abs=4))
    assert len(rig.seen(ActorRestarted)) == 5
    assert await counts(queue) == {}


async def test_a_stopped_receiver_finishes_what_runs_and_frees_the_rest(autojump_clock, queue):
    await queue.send_many(orders(3), key="a")
    async with open_rig(queue) as rig:
        receiver = rig.receive(rig.actor(taking(5), concurrency=3))
        await trio.sleep(1)
        receiver.stop()
        await receiver.wait_stopped()
        assert (rig.handled, await counts(queue)) == ([0], {"ready": 2})


def test_the_config_has_defaults_and_changes_by_copy():
    config = ReceiverActorConfig.default()
    assert config == ReceiverActorConfig(
        0.1, UnroutablePolicy.REJECT, AckPolicy.AFTER_HANDLING, RetryPolicy(3, 1, 2, 60, 0.1),
        10_000, 64 * 2**20,
    )  # fmt: skip
    changed = (
        config.with_poll_interval(2)
        .with_unroutable_policy(UnroutablePolicy.DEAD_LETTERS)
        .with_ack_policy(AckPolicy.ON_ENQUEUE)
        .with_retry(RetryPolicy(0))
        .with_max_in_flight(5)
        .with_max_bytes_in_flight(6)
    )
    assert changed == ReceiverActorConfig(2, "dead_letters", "on_enqueue", RetryPolicy(0), 5, 6)
    with pytest.raises(ConfigurationError, match="poll_interval"):
        config.with_poll_interval(0)


def test_the_nearest_route_wins_and_two_for_one_type_are_refused():
    class Rush(Order):
        pass

    near, far = Sink(), Sink()
    router = MapMessageRouter(Route(object, far), Route(Order, near))
    assert router.route(Envelope(Rush(1))) is near
    assert router.route(Envelope(Refund(1))) is far
    with pytest.raises(ConfigurationError, match="two routes for Order"):
        MapMessageRouter(Route(Order, near), Route(Order, far))
