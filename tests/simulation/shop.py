"""A worker and its messages, both drawn from the seed."""

import itertools
import random

import attrs
import trio

from nexus_trio import (
    Endpoint,
    HandlerContext,
    JsonSerializer,
    Mailbox,
    RetryAfter,
    RetryPolicy,
    UnrecoverableError,
    Worker,
)

MAX_RETRIES = 2
TIMEOUT = 1.5


@attrs.frozen
class Message:
    id: int
    key: str | None = None


@attrs.frozen
class Order(Message):
    """Its handler may send a `Receipt` to the second endpoint."""


@attrs.frozen
class Click(Message):
    """Handled by the batch."""


@attrs.frozen
class Payment(Message):
    """Its actor forwards it to a child, or asks the child."""


@attrs.frozen
class Receipt(Message):
    order: int = 0


ENDPOINT = Endpoint("memory://", serializer=JsonSerializer(Order, Click, Payment, Receipt))


class Shop:
    def __init__(self, oracle):
        self.oracle = oracle
        self.keyed_by = random.choice([{"broker"}, {"broker"}, {"handler"}, {"broker", "handler"}])
        kinds = random.choice(
            [[Order], [Click], [Order, Click], [Order, Click, Payment], [Payment]]
        )
        keys = [None, *"ab"][: random.randint(1, 3)]
        self.messages = [
            self._draw(random.choice(kinds), id, keys) for id in range(random.randint(2, 7))
        ]
        #: These go wrong every time; the others too seldom to be parked.
        self.doomed = {
            m: random.choice(self._mishaps_for(m, "fatal"))
            for m in self.messages
            if random.random() < 0.07
        }
        self._mishaps = {
            m: random.choices(self._mishaps_for(m, "later"), k=random.choice([0, 0, 0, 1, 2]))
            for m in self.messages
        }
        self._receipt_ids = itertools.count(100)

        retry = RetryPolicy(MAX_RETRIES, delay=random.choice([0, 0.5, 2]))
        # Starting and stopping are most of a seed's cost, so it has only the parts that it uses.
        self.sends_receipts = Order in kinds and random.random() < 0.3
        names = ["orders", "receipts"] if self.sends_receipts else ["orders"]
        self.worker = Worker(dict.fromkeys(names, ENDPOINT), retry=retry)
        if Order in kinds:
            self._add_order_handlers()
        if Click in kinds:
            self._add_batch_handler()
        if Payment in kinds:
            self._add_actor(random.choice(["forwards", "asks"]))

    def broker_key(self, message):
        return message.key if "broker" in self.keyed_by else None

    def _draw(self, kind, id, keys):
        can_have_key = kind is not Payment or "broker" in self.keyed_by  # an actor has no `key=`
        return kind(id, random.choice(keys) if can_have_key else None)

    def _mishaps_for(self, message, other):
        return ["raise", other] if isinstance(message, Payment) else ["raise", other, "hang"]

    async def _work(self, batch):
        if (seconds := random.choice([None, 0, 0.1, 1])) is not None:
            await trio.sleep(seconds)
        for m in batch:
            match self.doomed.get(m) or (self._mishaps.get(m) and self._mishaps[m].pop()):
                case "raise":
                    raise OSError(f"{m} went wrong")
                case "fatal":
                    raise UnrecoverableError(f"{m} is hopeless")
                case "later":
                    raise RetryAfter(random.choice([0, 1, 5]))
                case "hang":
                    await trio.sleep_forever()

    def _add_handler(self, function, **bounds):
        """Returns what the oracle is to hold its calls to."""
        bounds["concurrency"] = random.choice([1, 1, 3])
        bounds["rate_limit"] = random.choice([None, None, 5])
        key = (lambda message: message.key) if "handler" in self.keyed_by else None
        wait = random.choice([0, 0.1, 3])
        self.worker.handler(key=key, timeout=TIMEOUT, batch_wait=wait, **bounds)(function)
        return bounds

    def _add_order_handlers(self):
        async def ship(order: Order, ctx: HandlerContext):
            with self.oracle.call("ship", [order], **bounds):
                self.oracle.expect(ctx.attempt <= MAX_RETRIES + 1, f"{order}: an attempt too many")
                await self._work([order])
                if self.sends_receipts:
                    await ctx.send(Receipt(next(self._receipt_ids), order=order.id), to="receipts")

        async def file(receipt: Receipt):
            with self.oracle.call("file", [receipt]):
                await self._work([receipt])

        bounds = self._add_handler(ship)
        if self.sends_receipts:
            self.worker.handler(file)

    def _add_batch_handler(self):
        async def count(clicks: list[Click]):
            with self.oracle.call("count", clicks, **bounds):
                await self._work(clicks)

        bounds = self._add_handler(count, batch_size=random.choice([1, 3, 6]))

    def _add_actor(self, style):
        oracle, capacity = self.oracle, random.choice([1, 2])

        async def bank(ctx):
            async for payment in ctx:
                depth = ctx.self.statistics().mailbox_depth
                oracle.expect(depth <= capacity, f"{depth} messages in a mailbox for {capacity}")
                if style == "forwards":
                    with oracle.call("bank", [payment]):
                        await self._work([payment])  # an error restarts this actor
                    continue
                try:
                    await self._work([payment])
                except Exception as error:
                    ctx.fail(error)
                else:
                    ctx.reply("paid")

        @self.worker.actor(Payment)
        async def till(ctx):
            child = ctx.spawn(bank, mailbox=Mailbox(capacity=capacity))
            async for payment in ctx:
                if style == "forwards":
                    await ctx.forward(child)
                    continue
                with oracle.call("till", [payment]):
                    await child.ask(payment)  # an error restarts both
