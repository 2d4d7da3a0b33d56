import attrs
import pytest

from nexus_trio import ConfigurationError, Worker


@attrs.frozen
class Order:
    number: int


async def no_parameter(): ...
async def no_annotation(order): ...
async def not_a_message(order: dict): ...
async def unknown_name(order: "Nowhere"): ...  # noqa: F821
async def too_many(order: Order, second, third): ...
async def keyword_only(*, order: Order): ...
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
    with pytest.raises(ConfigurationError, match="no transport sqs://") as caught:
        Worker("sqs://user:hunter2@localhost/queue")
    assert "hunter2" not in str(caught.value)
