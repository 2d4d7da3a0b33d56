"""Wrong DSNs and sizes get an error that names the cause, and never the password."""

import pytest

from nexus_trio import ConfigurationError, JsonSerializer, open_transport
from nexus_trio.transports.dsn import Dsn, parse_seconds, parse_size
from tests.support.brokers import SERIALIZER


@pytest.mark.parametrize(
    ("dsn", "options", "cause"),
    [
        (None, {}, "must start with its scheme"),
        ("orders.db", {}, "must start with its scheme"),
        ("ftp://user:secret@host", {}, "cannot start with ftp://.*sqlite://"),
        ("sqlite://orders.db", {}, "three slashes"),
        ("sqlite:///", {}, "three slashes"),
        ("sqlite:///a%00b", {}, "three slashes"),
        ("sqlite:///:memory:", {}, "use the DSN memory://"),
        ("sqlite:///.", {}, "is a folder"),
        ("sqlite:///missing/q.db", {}, "folder does not exist"),
        ("sqlite:///q.db?qeue=a", {}, "'qeue'.*max_message_size, queue, redeliver_timeout"),
        ("sqlite:///q.db?queue=", {}, "queue is wrong"),
        ("sqlite:///q.db?queue=%ff", {}, "queue is wrong"),
        ("sqlite:///q.db?queue=a&queue=b", {}, "twice"),
        ("sqlite:///q.db?redeliver_timeout=0", {}, "seconds above 0"),
        ("sqlite:///q.db?redeliver_timeout=nan", {}, "seconds above 0"),
        ("sqlite:///q.db?max_message_size=big", {}, "expected a size"),
        ("sqlite:///q.db", {"redeliver_timeout": None}, "seconds above 0"),
        ("sqlite:///q.db", {"queue": ["a"]}, "queue is wrong"),
        ("memory://orders", {}, "no host or path"),
        ("memory://?broker=a", {}, "expected a MemoryBroker"),
        ("memory://", {"broker": object()}, "expected a MemoryBroker"),
    ],
)
async def test_a_wrong_dsn_is_explained_and_creates_nothing(
    tmp_path, monkeypatch, dsn, options, cause
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigurationError, match=cause) as caught:
        async with open_transport(dsn, SERIALIZER, options=options):
            pass
    assert "secret" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_plus_is_a_space_as_in_symfony_except_in_a_kafka_login():
    dsn = Dsn.parse(
        "kafka://a+b@host/t?sasl_plain_username=a+b&group=a+b&sasl_plain_password=+%20+"
    )
    assert dsn.authority == "a+b@host"
    assert list(dsn.query.values()) == ["a+b", "a b", "+ +"]
    assert Dsn.parse("redis://host/stream?auth=a+b%2B").query == {"auth": "a b+"}


@pytest.mark.parametrize("password", ["a?secret", "a?secret=b", "a?timeout=secret", "a/b?secret"])
def test_a_password_with_a_bare_question_mark_is_not_shown(password):
    dsn = Dsn.parse(f"amqp://user:{password}@host/exchange")
    with pytest.raises(ConfigurationError) as caught:
        dsn.options(timeout=parse_seconds)
    assert "secret" not in f"{caught.value} {dsn!r}"


async def test_options_beside_the_dsn_win():
    dsn = " MEMORY://?redeliver_timeout=5&max_message_size=2K\n"
    async with open_transport(dsn, SERIALIZER, options={"redeliver_timeout": 0.5}) as transport:
        assert (transport.lease, transport.max_message_size) == (0.5, 2048)


@pytest.mark.parametrize(
    ("text", "size"),
    [("1", 1), ("512k", 2**19), ("128M", 2**27), ("128 MiB", 2**27), ("1.5gb", 3 * 2**29)],
)
def test_sizes_are_powers_of_1024(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "0.1", "-1M", "M", "1e9", "1,5G", "12X", "9" * 5000])
def test_a_wrong_size_shows_the_right_form(text):
    with pytest.raises(ValueError, match="such as 512K"):
        parse_size(text)


@pytest.mark.parametrize(
    "dsn",
    [
        "amqp://user:hunter@sesame/x@127.0.0.1:1/%2f/orders",
        "redis://127.0.0.1:1/orders?auth=hunter&sesame",
        "kafka://127.0.0.1:1/orders?sasl_plain_password=hunter&sesame",
    ],
)
async def test_no_piece_of_an_unescaped_password_is_shown(dsn):
    with pytest.raises(ConfigurationError, match="password") as caught:
        async with open_transport(dsn, JsonSerializer()):
            pass
    assert "hunter" not in str(caught.value)
    assert "sesame" not in str(caught.value)
