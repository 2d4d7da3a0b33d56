"""Spans, counters and trace context."""

import json
import sys

import pytest
import trio
from opentelemetry import baggage, context, propagate
from opentelemetry.propagators.b3 import B3SingleFormat
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace import SpanKind, StatusCode

from nexus_trio import AckPolicy, TraceContextStamp, UnrecoverableError
from nexus_trio.messenger.tracing import NEXUS_HEADER, read_trace_context
from tests.messenger.rig import always, counts, open_rig, taking
from tests.support.messages import Order, orders

PARENT = f"00-{0xABC:032x}-{0xDEF:016x}-01"


async def test_the_span_lasts_for_the_attempt_and_records_its_error(autojump_clock, queue):
    async def handle(order):
        await trio.sleep(5)
        raise UnrecoverableError("no stock")

    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(handle))
        await trio.sleep(4)
        assert rig.telemetry.spans() == []
    (span,) = rig.telemetry.spans()
    assert (span.kind, span.status.status_code) == (SpanKind.CONSUMER, StatusCode.ERROR)
    assert span.attributes["error.type"] == "UnrecoverableError"
    assert span.attributes["messaging.system"] == "memory"


async def test_counters_count_messages(autojump_clock, queue):
    await queue.send_many(orders(2))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(taking(1)))
        await rig.idle()
    assert rig.telemetry.metrics()["nexus.messenger.messages.consumed"].unit == "{message}"


@pytest.mark.parametrize("target", [*AckPolicy, "tell"])
async def test_one_trace_runs_from_the_sender_into_the_handler(autojump_clock, queue, target):
    class Teller:
        path = "/teller"

        async def tell(self, order):
            rig.telemetry.tracer.start_span("work").end()

    async with open_rig(queue) as rig:
        with rig.telemetry.tracer.start_as_current_span("send") as sender:
            await queue.send(Order(1))
        await queue.send(Order(2))
        if target == "tell":
            rig.receive(Teller())
        else:
            rig.receive(rig.actor(Teller().tell), ack_policy=target)
        await rig.idle()
    first, second = rig.telemetry.spans()
    assert (first.parent.span_id, second.parent) == (sender.context.span_id, None)
    assert [span.parent for span in rig.telemetry.spans("work")] == [first.context, second.context]


@pytest.mark.parametrize(
    "headers", [{"traceparent": PARENT}, {NEXUS_HEADER: json.dumps({"traceparent": PARENT})}]
)
async def test_trace_context_is_read_from_either_header(autojump_clock, queue, headers):
    assert read_trace_context(headers) == TraceContextStamp({"traceparent": PARENT})
    await queue.send(Order(1), headers=headers)
    async with open_rig(queue) as rig:
        rig.receive(rig.actor())
        await rig.idle()
    (span,) = rig.telemetry.spans()
    assert (span.context.trace_id, span.parent.span_id) == (0xABC, 0xDEF)


@pytest.fixture
def with_b3():
    before = propagate.get_global_textmap()
    propagate.set_global_textmap(CompositePropagator([before, B3SingleFormat()]))
    yield
    propagate.set_global_textmap(before)


@pytest.mark.parametrize(
    "headers",
    [
        {"Traceparent": PARENT},
        {"b3": f"{0xABC:032x}-{0xDEF:016x}-1"},
        {"X-B3-TraceId": f"{0xABC:032x}", "X-B3-SpanId": f"{0xDEF:016x}", "X-B3-Sampled": "1"},
    ],
    ids=["capitals", "b3", "b3 in three headers"],
)
async def test_any_configured_propagator_is_read_in_any_case(
    autojump_clock, queue, with_b3, headers
):
    await queue.send(Order(1), headers=headers)
    async with open_rig(queue) as rig:
        rig.receive(rig.actor())
        await rig.idle()
    (span,) = rig.telemetry.spans()
    assert (span.context.trace_id, span.parent.span_id) == (0xABC, 0xDEF)


async def test_baggage_travels_without_a_trace(autojump_clock, queue):
    seen = []

    async def handle(order):
        seen.append(baggage.get_baggage("tenant"))

    token = context.attach(baggage.set_baggage("tenant", "ada"))
    await queue.send(Order(1))
    context.detach(token)
    await queue.send(Order(2), headers={"Baggage": "tenant=bob"})
    await queue.send(Order(3))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(handle))
        await rig.idle()
    assert seen == ["ada", "bob", None]


async def test_trace_context_is_written_in_both_forms(autojump_clock, queue):
    async with open_rig(queue) as rig:
        with rig.telemetry.tracer.start_as_current_span("send"):
            await queue.send(Order(1))
    (delivery,) = await queue.get(1, 1)
    assert json.loads(delivery.headers[NEXUS_HEADER]) == {
        "traceparent": delivery.headers["traceparent"]
    }


@pytest.mark.parametrize("name", ["traceparent", NEXUS_HEADER])
async def test_a_broken_trace_header_does_not_stop_the_message(autojump_clock, queue, name):
    await queue.send(Order(1), headers={name: "[" * 5000})
    async with open_rig(queue) as rig:
        rig.receive(rig.actor())
        await rig.idle()
    assert rig.telemetry.outcomes() == ["acked"]


async def test_an_error_in_the_event_listener_changes_nothing(autojump_clock, queue, caplog):
    await queue.send(Order(1))
    async with open_rig(queue) as rig:
        rig.receive(rig.actor(always(UnrecoverableError())), events=lambda event: 1 / 0)
        await rig.idle()
    assert await counts(queue) == {"failed": 1}
    assert "ZeroDivisionError" in caplog.text


async def test_without_a_provider_no_telemetry_call_is_made_per_message(autojump_clock, queue):
    calls = []

    def profile(frame, event, arg):
        if event == "call" and "telemetry" in frame.f_globals.get("__name__", ""):
            calls.append(frame.f_code.co_name)

    await queue.send_many(orders(5000))
    async with open_rig(queue, traced=False) as rig:
        rig.receive(rig.actor())
        sys.setprofile(profile)
        try:
            await rig.idle()
        finally:
            sys.setprofile(None)
    assert len(rig.handled) == 5000
    assert 0 < len(calls) < 1000
