"""DSNs, passwords, TLS and sockets."""

import logging
import traceback
from contextlib import suppress

import pytest
import trio

from nexus_trio import ConfigurationError, TransportError, open_transport
from nexus_trio.transports.dsn import Dsn
from nexus_trio.transports.redis.settings import Settings
from tests.support.brokers import SERIALIZER, Note, numbers, take
from tests.support.redis_server import PASSWORD, USER


def settings(dsn, **options):
    return Settings.from_dsn(Dsn.parse(dsn, options))


async def round_trip(dsn, **options):
    async with open_transport(dsn, SERIALIZER, options=options) as transport:
        await transport.send(Note(7))
        assert numbers(taken := await take(transport, 1)) == [7]
        assert not await transport.ack(taken)


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("redis://h", {"address": "h:6379", "stream": "messages", "group": "symfony"}),
        ("redis://h", {"lease": 30, "foreign_lease": 3600}),
        ("redis://h?redeliver_timeout=5", {"lease": 5, "foreign_lease": 5}),
        ("redis://h:1/a%20b/g/c/?stream=x", {"stream": "a%20b", "consumer_prefix": "c", "port": 1}),
        ("redis://[::1]?stream=s&dbindex=2", {"host": "::1", "stream": "s", "database": 2}),
        ("redis://p%40ss@h", {"username": None, "password": "p@ss"}),
        ("redis://:p@h", {"username": None, "password": "p"}),
        ("redis://u:p@h?auth=q", {"username": None, "password": "q"}),
        ("redis://h?auth[0]=u&auth[1]=p", {"username": "u", "password": "p"}),
        ("redis://u:p@/run/r.sock", {"address": "/run/r.sock", "username": "u"}),
    ],
)
def test_a_dsn_means_what_it_does_to_symfony(dsn, expected):
    found = settings(dsn)
    assert {name: getattr(found, name) for name in expected} == expected


def test_options_without_a_meaning_here_get_one_log_line(caplog):
    caplog.set_level(logging.INFO)
    settings("redis://h?lazy=1&claim_interval=5&serializer=1&timeout=0&sentinel_master=")
    [line] = caplog.messages
    assert line.endswith("lazy, claim_interval, serializer, timeout, sentinel_master")


@pytest.mark.parametrize(
    ("dsn", "reason"),
    [
        ("redis://h?sentinel_master=m", "Sentinel"),
        ("redis://a:1,redis://b:2", "Cluster"),
        ("redis://h?serializer=2", "can be read"),
        ("redis://h?ssl[cafile]=x", "use rediss://"),
        ("rediss://h?ssl[cafile]=/missing", "cannot use ssl"),
        ("redis://h?dbindex=x", "whole number"),
        ("redis://h?steam=x", "known ones"),
        ("redis://h//g", "expected redis://"),
        ("redis://h:99999", "expected redis://"),
        ("redis://hunter2/hunter2@h", "%2F"),
        ("redis://hunter2?hunter2@h", "%3F"),
        ("redis://u:hunter2/x@h", "%2F"),
    ],
)
def test_a_wrong_dsn_is_refused_with_the_reason(dsn, reason):
    with pytest.raises(ConfigurationError, match=reason) as caught:
        settings(dsn)
    assert "hunter2" not in str(caught.value)


async def test_a_user_logs_in_and_a_wrong_password_is_never_shown(broker):
    await round_trip(broker.dsn.replace("//", f"//{USER}:{PASSWORD}@"))
    wrong = broker.dsn.replace("//", f"//{USER}:hunter2@")
    with pytest.raises(TransportError, match="invalid username-password") as caught:
        await round_trip(wrong)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_tls_checks_the_authority_and_the_name(broker):
    dsn = f"rediss://{broker.server.secure_address}/{broker.stream}"
    trusting = f"{dsn}?ssl[cafile]={broker.server.certificates.ca_file}"
    await round_trip(trusting)
    await round_trip(dsn, ssl_context=broker.server.certificates.client_context())
    await round_trip(dsn, ssl={"verify_peer": False})
    for wrong in (dsn, f"{trusting}&ssl[peer_name]=other.invalid"):
        with pytest.raises(TransportError, match="certificate verify failed"):
            await round_trip(wrong)


async def test_a_unix_socket_and_another_database(broker):
    folder = broker.server.folder
    await round_trip(f"redis://{folder}/redis.sock?stream={broker.stream}&dbindex=3")
    assert not broker.call("EXISTS", broker.stream)


async def test_a_server_that_is_down_is_an_error_that_names_it(own_broker):
    own_broker.server.kill()
    with pytest.raises(TransportError, match=own_broker.server.address):
        await round_trip(own_broker.dsn)


async def test_a_tls_connection_that_the_server_closed_is_made_anew(broker):
    dsn = f"rediss://{broker.server.secure_address}/{broker.stream}"
    options = {"ssl_cafile": broker.server.certificates.ca_file}
    async with open_transport(dsn, SERIALIZER, options=options) as transport:
        link = transport.session.link
        first = await transport._call(link.call, "CLIENT", "ID")
        assert broker.call("CLIENT", "KILL", "ID", first) == 1
        with trio.fail_after(10):
            while True:
                with suppress(TransportError):  # a call may be under way before the news arrives
                    assert await transport._call(link.call, "CLIENT", "ID") != first
                    break
