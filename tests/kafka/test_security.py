import base64
import json
import logging
import time
import traceback

import pytest
import trio

from nexus_trio.kafka import AIOKafkaAdminClient, AIOKafkaConsumer, AIOKafkaProducer
from nexus_trio.kafka.abc import AbstractTokenProvider
from nexus_trio.kafka.errors import KafkaConnectionError
from nexus_trio.kafka.helpers import create_ssl_context
from tests.conftest import running
from tests.support.kafka_server import PASSWORD, USER, KafkaServer


def login(server, **options):
    return {
        "bootstrap_servers": server.secure_address,
        "security_protocol": "SASL_SSL",
        "ssl_context": create_ssl_context(cafile=server.certificates.ca_file),
        "sasl_plain_username": USER,
        "sasl_plain_password": PASSWORD,
        **options,
    }


async def test_records_travel_with_sasl_over_tls(kafka, topic):
    async with AIOKafkaProducer(**login(kafka)) as producer:
        await producer.send_and_wait(topic.name, b"private")
    async with AIOKafkaConsumer(topic.name, auto_offset_reset="earliest", **login(kafka)) as reader:
        assert (await reader.getone()).value == b"private"


@pytest.mark.parametrize("kind", [AIOKafkaProducer, AIOKafkaConsumer, AIOKafkaAdminClient])
async def test_a_wrong_password_is_named_as_the_cause_and_not_shown(kafka, kind, caplog):
    caplog.set_level(logging.DEBUG)
    password = "wrong-battery"
    with pytest.raises(KafkaConnectionError, match="Invalid username or password") as caught:
        async with kind(**login(kafka, sasl_plain_password=password)):
            pass
    assert password not in "".join(traceback.format_exception(caught.value)) + caplog.text


class OAuthServer(KafkaServer):
    """Takes unsigned tokens, which is Kafka's mode for tests."""

    def __init__(self, folder):
        super().__init__(folder)
        module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
        with open(folder / "server.properties", "a") as file:
            file.write(
                "sasl.enabled.mechanisms=OAUTHBEARER\n"
                "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config="
                f'{module} required unsecuredLoginStringClaim_sub="broker";\n'
            )


@pytest.fixture
def oauth_kafka(tmp_path_factory):
    with running(OAuthServer, tmp_path_factory) as server:
        yield server


async def test_a_token_provider_runs_in_trio(oauth_kafka):
    class Provider(AbstractTokenProvider):
        async def token(self):
            await trio.sleep(0.001)
            parts = {"alg": "none"}, {"sub": USER, "exp": int(time.time()) + 600}
            encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
            return "".join(part.decode().rstrip("=") + "." for part in encoded)

    options = login(oauth_kafka, sasl_mechanism="OAUTHBEARER", sasl_oauth_token_provider=Provider())
    async with AIOKafkaAdminClient(**options) as admin:
        assert await admin.list_topics() == []
