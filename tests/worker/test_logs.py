"""What the log and the counters say about messages."""

import logging

import pytest

from nexus_trio import RetryPolicy, Worker
from nexus_trio._util.logs import duration
from tests.support.messages import Order, Refund, orders
from tests.support.workers import drain, parked, send, started


async def test_a_noisy_error_hides_no_other_kind_or_level(autojump_clock, caplog):
    worker = Worker("memory://", retry=RetryPolicy(max_retries=1))

    @worker.handler
    async def ship(order: Order):
        if order.id == 28:
            int("from another line")
        raise (KeyError if order.id == 29 else ValueError)(f"order {order.id}")

    await send(worker, orders(30))
    await drain(worker)
    for level in (logging.WARNING, logging.ERROR):
        lines = [each.message for each in caplog.records if each.levelno == level and each.exc_info]
        assert len(lines) == 12
        assert any("another line" in line for line in lines)
        assert any("KeyError" in line for line in lines)
    assert "36 more message failures were not logged" in caplog.text


async def test_a_line_about_a_message_has_fields_and_says_its_wait_plainly(autojump_clock, caplog):
    worker = Worker("memory://", retry=RetryPolicy(1, 3560, max_delay=3560, jitter=0))
    ids = []

    @worker.handler
    async def ship(order: Order, ctx):
        ids.append(ctx.envelope.message_id)
        raise OSError

    await send(worker, orders(1))
    await drain(worker)
    first = caplog.records[0]
    assert "will be retried in 59 min" in first.message
    assert (first.message_id, first.message_type, first.handler) == (ids[0], "Order", "ship")


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0, "0 s"), (0.097, "97 ms"), (1.5, "1.5 s"), (9.97, "10 s"), (119, "119 s"),
        (150, "2.5 min"), (86_400, "24 h"), (86_400 * 3650, "3,650 days"),
    ],
)  # fmt: skip
def test_durations_read_as_people_say_them(seconds, words):
    assert duration(seconds) == words


async def test_counters_have_the_handler_and_the_type_and_begin_at_zero(autojump_clock):
    worker = Worker("memory://", retry=RetryPolicy(max_retries=0))

    @worker.handler
    async def book(message: Order | Refund):
        assert isinstance(message, Order)

    await send(worker, [*orders(2), Refund(1)])
    async with started(worker, until_empty=True) as handle:
        await handle.wait_stopped()
    totals = {
        (m.name.rpartition(".")[2], m.attributes["nexus.message.type"]): m.value
        for m in handle.metrics()
        if m.name.endswith(("consumed", "parked")) and m.attributes["nexus.handler"] == "book"
    }
    assert totals == {
        ("consumed", "Order"): 2, ("consumed", "Refund"): 0,
        ("parked", "Order"): 0, ("parked", "Refund"): 1,
    }  # fmt: skip


@pytest.mark.parametrize("trouble", ["a record factory", "a filter"])
async def test_the_programs_logging_hooks_stop_no_worker(
    autojump_clock, caplog, capsys, monkeypatch, trouble
):
    def with_message_id(*arguments, **options):
        record = logging.LogRecord(*arguments, **options)
        record.message_id = "-"
        return record

    if trouble == "a filter":
        monkeypatch.setattr(caplog.handler, "filters", [lambda record: record.request_id])
    else:
        monkeypatch.setattr(logging, "_logRecordFactory", with_message_id)
    worker = Worker("memory://")

    @worker.handler
    async def ship(order: Order):
        raise OSError

    await send(worker, orders(1))
    await drain(worker)
    assert [each.attempts for each in await parked(worker)] == [4]
    assert "is parked" in (capsys.readouterr().err if trouble == "a filter" else caplog.text)
