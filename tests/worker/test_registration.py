import typing

import attrs
import pytest

from nexus_trio import ConfigurationError, Endpoint, JsonSerializer, Worker


@attrs.frozen
class Order:
    number: int


async def no_parameter(): ...
async def no_annotation(order): ...
async def not_a_message(order: dict): ...
async def unknown_name(order: "Nowhere"): ...  # noqa: F821
async def too_many(order: Order, second, third): ...
async def keyword_only(*, order: Order): ...
async def bare_list(orders: typing.List): ...  # noqa: UP006
async def wrong_context(order: Order, ctx: int): ...
async def generator(order: Order):
    yield


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (no_parameter, "must take one message"),
        (no_annotation, "annotating 'order'"),
        (not_a_message, "dict cannot be a message"),
        (unknown_name, "'Nowhere' is not defined"),
        (too_many, "must take one message"),
        (keyword_only, "must take one message"),
        (bare_list, "list cannot be a message"),
        (wrong_context, "may take a HandlerContext"),
        (generator, "must not `yield`"),
    ],
)
def test_a_wrong_signature_is_named(function, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        Worker("memory://").handler(function)
    assert function.__name__ in str(caught.value)


def test_the_decorator_returns_the_function_and_reads_a_string_annotation():
    async def ship(order: "Order"): ...

    worker = Worker("memory://")
    assert worker.handler(ship) is ship
    assert worker.types == [Order]


def test_a_type_has_one_handler():
    worker = Worker("memory://")

    @worker.handler
    async def ship(order: Order): ...

    async def bill(ctx): ...

    with pytest.raises(ConfigurationError, match="ship and bill both handle Order"):
        worker.actor(Order)(bill)


def test_the_actor_decorator_needs_types():
    async def ledger(ctx): ...

    with pytest.raises(ConfigurationError, match=r"@worker.actor\(OrderPlaced\)"):
        Worker("memory://").actor(ledger)


async def test_a_worker_without_handlers_does_not_park_the_whole_queue():
    with pytest.raises(ConfigurationError, match="no handlers"):
        await Worker("memory://").run()


def test_an_unknown_scheme_is_refused_without_the_password():
    with pytest.raises(ConfigurationError, match="cannot start with sqs://") as caught:
        Worker("sqs://user:hunter2@localhost/queue")
    assert "hunter2" not in str(caught.value)


async def ship(order: Order): ...


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("concurrency", 0), ("concurrency", 1.5), ("timeout", 0), ("timeout", None),
        ("timeout", float("nan")), ("retry", 3), ("retry", 0), ("rate_limit", 0),
        ("batch_size", 0), ("batch_size", 10), ("batch_wait", -1), ("key", "number"), ("key", ship),
    ],
)  # fmt: skip
def test_a_wrong_option_is_named(option, value):
    with pytest.raises(ConfigurationError, match=option):
        Worker("memory://").handler(**{option: value})(ship)


@pytest.mark.parametrize("endpoints", [{}, {"": "memory://"}, {"a/b": "memory://"}])
def test_endpoints_need_names(endpoints):
    with pytest.raises(ConfigurationError, match="need names"):
        Worker(endpoints)


def test_an_endpoint_takes_a_default_or_a_serializer():
    with pytest.raises(ConfigurationError, match="`default` or `serializer`"):
        Endpoint("memory://", default=Order, serializer=JsonSerializer(Order))
