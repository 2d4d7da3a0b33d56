"""With a ratio sampler, the short cut for unsampled messages gives what the SDK would."""

import random

import pytest
import trio
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from nexus_trio import (
    JsonSerializer,
    MapMessageRouter,
    ReceiverActor,
    Route,
    open_actor_system,
    open_transport,
)
from nexus_trio.messenger.receiver.sampling import QuickSampler
from tests.support.messages import Order, orders

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def handle(count, ratio, headers=None):
    """Returns the exported spans, and what each handler saw of its trace."""
    provider, exporter = (
        TracerProvider(sampling.ParentBasedTraceIdRatio(ratio)),
        InMemorySpanExporter(),
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    seen = []

    async def behavior(ctx):
        async for _ in ctx:
            outer = trace.get_current_span().get_span_context()
            with provider.get_tracer("test").start_as_current_span("work") as work:
                assert work.get_span_context().trace_id == outer.trace_id
            seen.append((outer, dict(baggage.get_all())))

    async with (
        open_transport("memory://", JsonSerializer(Order)) as queue,
        open_actor_system(tracer_provider=provider) as system,
    ):
        await queue.send_many(orders(count), headers=headers)
        system.spawn(ReceiverActor(queue, MapMessageRouter(Route(Order, system.spawn(behavior)))))
        await trio.sleep(1)
    assert len(seen) == count
    return exporter.get_finished_spans(), seen


async def test_the_ratio_holds_and_a_handlers_spans_share_the_decision(autojump_clock, monkeypatch):
    monkeypatch.setattr(random, "getrandbits", random.Random(0).getrandbits)
    spans, seen = await handle(2000, 0.1)
    traces = {
        name: {span.context.trace_id for span in spans if span.name == name}
        for name in ("messenger.receive", "work")
    }
    assert 160 < len(traces["messenger.receive"]) < 240
    assert traces["work"] == traces["messenger.receive"]
    assert len({context.trace_id for context, _ in seen}) == 2000


@pytest.mark.parametrize(("flags", "exported"), [("00", 0), ("01", 2)])
@pytest.mark.parametrize("extra", [{}, {"baggage": "tenant=7"}])
async def test_the_producers_decision_and_state_are_kept(autojump_clock, flags, exported, extra):
    headers = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-{flags}", "tracestate": "a=b", **extra}
    spans, [(context, items)] = await handle(1, 1 - int(flags), headers)
    assert len(spans) == exported
    assert (f"{context.trace_id:032x}", dict(context.trace_state)) == (TRACE, {"a": "b"})
    assert items == ({"tenant": "7"} if extra else {})


@pytest.mark.parametrize(
    ("sampler", "taken"),
    [
        (sampling.ParentBasedTraceIdRatio(1e-05), True),
        (sampling.TraceIdRatioBased(0.5), False),
        (sampling.DEFAULT_ON, False),
        (
            sampling.ParentBased(
                sampling.TraceIdRatioBased(0.5), remote_parent_not_sampled=sampling.ALWAYS_ON
            ),
            False,
        ),
    ],
)
def test_only_the_standard_ratio_sampler_is_cut_short(sampler, taken):
    assert (QuickSampler.of(TracerProvider(sampler).get_tracer("test")) is not None) == taken
