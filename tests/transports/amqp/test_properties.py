"""What another producer says in AMQP's properties."""

import trio
from pamqp.commands import Basic

from nexus_trio import Endpoint, HandlerContext, RetryAfter, Worker
from tests.support.messages import Order
from tests.support.workers import drain, parked


async def test_properties_choose_the_handler_and_are_visible_on_each_attempt(broker, other_client):
    dsn = f"{broker.dsn}?exchange[type]=topic&queues[{broker.queue}][binding_keys][0]=order.*"
    worker, seen = Worker(Endpoint(dsn)), []

    @worker.handler
    async def ship(order: Order, ctx: HandlerContext):
        envelope = ctx.envelope
        seen.append((envelope.message_id, envelope.correlation_id, envelope.reply_to))
        assert envelope.headers["amqp.routing_key"] == "order.eu"
        assert envelope.headers["amqp.message_id"] == "m-Order"
        if len(seen) == 1:
            raise RetryAfter(2)  # long enough to come back as a copy

    async with worker.connect() as transport:
        await transport.prepare()
    for name in ("OrderCancelled", "Order"):
        properties = Basic.Properties(
            message_type=name, message_id=f"m-{name}", correlation_id="c", reply_to="answers"
        )
        other_client(
            "basic_publish", b'{"id": 1}', exchange=broker.queue, routing_key="order.eu",
            properties=properties,
        )  # fmt: skip
    with trio.fail_after(60):
        await drain(worker)
    assert seen == [("m-Order", "c", "answers")] * 2
    [failed] = await parked(worker)
    assert "unknown type 'OrderCancelled'" in failed.error
    assert failed.headers["amqp.routing_key"] == "order.eu"
