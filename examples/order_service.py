"""A web service and its worker in one process. It needs `pip install "hypercorn[trio]"`.

    python examples/order_service.py 8000
    curl -i 127.0.0.1:8000/orders -d '{"order_id": "A1", "customer": "ada", "cents": 1250}'

An order goes from HTTP to queue.db, is charged, and is written to shop.db. Clients may post an
order twice, and a crash may repeat one, so both steps go by the order's id.
"""

import argparse
import logging
import random
import signal
import sqlite3
from contextlib import closing, contextmanager
from functools import partial
from typing import Annotated

import hypercorn.trio
import msgspec
import trio
from trio_util import wait_any

from nexus_trio import HandlerContext, LifecycleThresholds, RetryPolicy, TransportError, Worker

MAX_BODY = 16 * 1024
SHOP = "shop.db"

logger = logging.getLogger("order_service")

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=100)]


class OrderPlaced(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    order_id: Name
    customer: Name
    cents: Annotated[int, msgspec.Meta(gt=0, le=10**9)]


class OrderPaid(msgspec.Struct, frozen=True):
    order: OrderPlaced
    receipt: str


# The worker


@contextmanager
def create_table():
    with closing(sqlite3.connect(SHOP)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(
            "CREATE TABLE IF NOT EXISTS orders"
            " (order_id TEXT PRIMARY KEY, customer TEXT, cents INTEGER, receipt TEXT)"
        )
    yield


worker = Worker("sqlite:///queue.db", lifespan=create_table)


async def call_payment_api(cents: int, *, idempotency_key: str) -> str:
    """Simulates a slow API that fails one call in five, and charges once for each key."""
    await trio.sleep(0.1)
    if random.random() < 0.2:
        raise ConnectionError("the payment API is unavailable")
    return f"receipt-{idempotency_key}-{cents}"


@worker.handler(concurrency=20, timeout=5, retry=RetryPolicy(max_retries=12, delay=0.1))
async def charge(order: OrderPlaced, ctx: HandlerContext) -> None:
    receipt = await call_payment_api(order.cents, idempotency_key=order.order_id)
    await ctx.send(OrderPaid(order, receipt))


@worker.handler(batch_size=100, batch_wait=0.2)
def record(batch: list[OrderPaid]) -> None:
    """sqlite3 blocks, so this is a plain `def`, which runs in a thread."""
    rows = [(p.order.order_id, p.order.customer, p.order.cents, p.receipt) for p in batch]
    with closing(sqlite3.connect(SHOP)) as db, db:
        db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)


# The web service


async def app(queue, scope, receive, send) -> None:
    if scope["type"] == "lifespan":
        for step in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{step}.complete"})
    elif scope["type"] == "http":
        status, text = await take_order(queue, scope, receive)
        body = msgspec.json.encode({"detail": text})
        headers = [(b"content-type", b"application/json"), (b"allow", b"POST")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
    else:
        await send({"type": "websocket.close"})


async def take_order(queue, scope, receive) -> tuple[int, str]:
    if scope["path"] != "/orders":
        return 404, "orders go to /orders"
    if scope["method"] != "POST":
        return 405, "use POST"
    body, more = b"", True
    while more:
        event = await receive()
        if event["type"] == "http.disconnect":
            return 400, "the request was cut off"
        body, more = body + event.get("body", b""), event.get("more_body", False)
        if len(body) > MAX_BODY:
            return 413, f"an order has at most {MAX_BODY} bytes"
    try:
        order = msgspec.json.decode(body, type=OrderPlaced)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return 400, str(error)
    try:
        await queue.send(order, key=order.customer)  # returns once the order is on disk
    except TransportError as error:
        logger.error("An order was refused: %s", error)
        return 503, "try again later"
    return 202, "accepted"


# Both together


async def main(port: int, limit: int | None) -> None:
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{port}"]
    config.errorlog = logger
    limits = LifecycleThresholds(message_limit=limit)

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        # The server has its own connection, so its last requests can outlive the worker.
        async with worker.connect() as queue, trio.open_nursery() as nursery:
            handle = await nursery.start(partial(worker.run, thresholds=limits))
            stop = partial(wait_any, signals.__anext__, handle.wait_stopping)
            await hypercorn.trio.serve(partial(app, queue), config, shutdown_trigger=stop)
            handle.shutdown(reason="the server has stopped")
    logger.info("The worker has stopped: %s", await handle.wait_stopping())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Take orders over HTTP, and handle them.")
    parser.add_argument("port", type=int, help="on 127.0.0.1; 0 takes a free one")
    parser.add_argument("--limit", type=int, help="stop after this many messages")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    trio.run(main, arguments.port, arguments.limit)
