"""DSNs, TLS and SASL."""

import asyncio
import signal
import sys
import traceback

import pytest
import trio

from nexus_trio import ConfigurationError, Endpoint, TransportError, Worker, open_transport
from nexus_trio.kafka.abc import AbstractTokenProvider
from tests.support.brokers import PATIENCE, SERIALIZER, Note
from tests.support.kafka_server import PASSWORD, SESSION_SECONDS, USER
from tests.support.kafka_wire import unsigned_token
from tests.support.servers import free_port
from tests.support.workers import until


def secure_dsn(topic, password=PASSWORD):
    return (
        f"kafka://{topic.server.secure_address}/{topic.topic}?group={topic.group}"
        f"&security_protocol=SASL_SSL&sasl_plain_username={USER}&sasl_plain_password={password}"
    )


async def connect(dsn):
    async with open_transport(dsn, SERIALIZER) as transport:
        await transport.prepare()


@pytest.mark.parametrize("trust", ["ssl_cafile", "ssl_context"])
async def test_a_worker_runs_on_sasl_over_tls(topic, kafka, trust, caplog):
    caplog.set_level("DEBUG")
    dsn, options, seen = secure_dsn(topic), topic.options(), []
    if trust == "ssl_cafile":
        dsn += f"&ssl_cafile={kafka.certificates.ca_file}"
    else:
        options["ssl_context"] = kafka.certificates.client_context()
    worker = Worker(Endpoint(dsn, options=options))

    @worker.handler
    async def handle(note: Note):
        seen.append(note)

    async with worker.connect() as transport:
        await transport.send(Note(1))
    await worker.run(until_empty=True)
    assert seen == [Note(1)]
    assert PASSWORD not in caplog.text


async def test_a_wrong_password_is_named_as_the_cause_and_never_shown(topic, kafka, caplog):
    caplog.set_level("DEBUG")
    password = "battery-staple"
    with pytest.raises(TransportError, match="Invalid username or password") as caught:
        await connect(f"{secure_dsn(topic, password)}&ssl_cafile={kafka.certificates.ca_file}")
    assert password not in "".join(traceback.format_exception(caught.value)) + caplog.text


def login(topic, **options):
    topic.dsn = f"kafka://{topic.server.login_address}/{topic.topic}?group={topic.group}"
    return {"security_protocol": "SASL_PLAINTEXT", **options}


async def test_a_worker_logs_in_again_before_the_broker_hangs_up(topic, caplog):
    await topic.send([Note(0)])
    options, seen = login(topic, sasl_plain_username=USER, sasl_plain_password=PASSWORD), []
    async with topic.working(seen.append, **options), topic.open(**options) as sender:
        await sender.send(Note(1))
        await until(lambda: len(seen) == 2)
        caplog.clear()
        await trio.sleep(SESSION_SECONDS + 0.5)
        await sender.send(Note(2))
        await until(lambda: len(seen) == 3)
        complaints = [line for line in caplog.messages if "in the clear" not in line]
    assert complaints == []


@pytest.mark.parametrize("loop", [trio, asyncio], ids=["trio", "asyncio"])
async def test_a_token_provider_may_be_written_for_either_loop(topic, loop):
    class Provider(AbstractTokenProvider):
        async def token(self):
            await loop.sleep(0.001)
            return unsigned_token()

    options = login(topic, sasl_mechanism="OAUTHBEARER", sasl_oauth_token_provider=Provider())
    seen = []
    async with topic.working(seen.append, **options), topic.open(**options) as sender:
        await sender.send(Note(1))
        await until(lambda: seen == [1])


async def test_a_token_providers_error_is_named(topic):
    class Provider(AbstractTokenProvider):
        async def token(self):
            raise LookupError("the vault is sealed")

    options = login(topic, sasl_mechanism="OAUTHBEARER", sasl_oauth_token_provider=Provider())
    with pytest.raises(TransportError, match="the vault is sealed"):
        async with topic.open(**options):
            pass


async def test_closing_does_not_wait_for_a_silent_broker_to_end_tls(topic, kafka):
    dsn = f"{secure_dsn(topic)}&ssl_cafile={kafka.certificates.ca_file}"
    try:
        async with open_transport(dsn, SERIALIZER) as transport:
            await transport.send(Note(1))
            await transport.prepare()
            kafka.signal(signal.SIGSTOP)
            began = trio.current_time()
        assert trio.current_time() - began < 10  # asyncio would wait for 30 s
    finally:
        kafka.signal(signal.SIGCONT)


async def test_an_untrusted_certificate_is_refused(topic):
    with pytest.raises(TransportError, match="certificate verify failed"):
        await connect(secure_dsn(topic))


async def test_a_closed_port_fails_without_a_wait():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(TransportError, match=f"{address}.*Connect call failed"):
        await connect(f"kafka://{address}/orders?group=g")


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("HOST", "one topic"),
        ("HOST/a/b", "one topic"),
        ("/orders", "expected brokers"),
        ("127.0.0.1:99999/orders", "expected brokers"),
        ("me:s3cret@HOST/orders", "credentials as options"),
        ("HOST/orders?grup=g", "no option 'grup'.*session_timeout_ms"),
        ("HOST/orders?group=a b", "failed_topic="),
        ("HOST/orders?failed_topic=orders", "cannot be the failed topic"),
        ("HOST/orders?enable_auto_commit=true", "could lose"),
        ("HOST/orders?acks=1", "could lose"),
        ("HOST/orders?session_timeout_ms=soon", "session_timeout_ms"),
        ("HOST/orders?session_timeout_ms=-1", "session_timeout_ms"),
        ("HOST/orders?sasl_plain_password=s3cret", "security_protocol"),
        ("HOST/orders?security_protocol=SASL_PLAINTEXT", "sasl_plain_username"),
        ("HOST/orders?security_protocol=SSL&ssl_context=x", "options="),
        ("HOST/orders?security_protocol=SSL&ssl_cafile=missing.pem", "missing.pem"),
    ],
)
async def test_a_wrong_dsn_is_explained(rest, complaint):
    dsn = "kafka://" + rest.replace("HOST", f"127.0.0.1:{free_port()}")
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        await connect(dsn)
    assert "s3cret" not in str(caught.value)


async def test_sending_needs_no_group_but_consuming_does(topic, kafka):
    async with open_transport(f"kafka://{kafka.address}/{topic.topic}", SERIALIZER) as transport:
        await transport.send(Note(1))
        with pytest.raises(ConfigurationError, match="consumer group"):
            await transport.get(1, 1)


async def test_an_option_that_aiokafka_refuses_stops_the_worker(topic):
    refused = pytest.RaisesExc(ConfigurationError, match="max_poll_records")
    with pytest.RaisesGroup(refused, flatten_subgroups=True), trio.fail_after(PATIENCE):
        async with topic.working(print, max_poll_records=0):
            await trio.sleep_forever()


async def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("nexus_trio.transports.kafka.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "aiokafka", None)
    with pytest.raises(ConfigurationError, match=r"nexus-trio\[kafka\]"):
        open_transport(f"kafka://127.0.0.1:{free_port()}/orders", SERIALIZER)
