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
from tests.support.redis_server import PASSWORD, USER, Pair, RedisServer
from tests.support.servers import free_port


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
        ("redis://h:1/a%20b/g/c/?stream=x", {"stream": "a%20b", "consumer_prefix": "c"}),
        ("redis://h:1?port=2", {"address": "h:1"}),
        ("redis://[::1]?stream=2&dbindex=3", {"address": "::1:6379", "stream": "2", "database": 3}),
        ("redis://h/2/g", {"stream": "2", "group": "g", "database": 0}),
        ("valkey://h/s?auto_setup=no", {"stream": "s", "tls": None, "auto_setup": False}),
        ("redis://h:26379/s?sentinel=m", {"addresses": (("h", 26379),), "service": "m"}),
        ("redis:?host[a:1]&host[b]&sentinel_master=m", {"addresses": (("a", 1), ("b", 6379))}),
        ("redis:///s/g?host[a:1]&redis_sentinel=m", {"service": "m", "stream": "s", "group": "g"}),
        ("redis:p@?host[a]&sentinel=m&auth=q", {"password": "p", "sentinel_login": ("q",)}),
        ("redis:?host[a]&sentinel=m&auth=q", {"password": "q", "sentinel_login": ("q",)}),
        ("redis://u:p@h?sentinel=m", {"username": "u", "password": "p", "sentinel_login": ()}),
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
        ("redis://a:1,redis://b:2", "Cluster is not supported"),
        ("valkey://a/s,valkey://b", "Cluster is not supported"),
        ("redis:?host[a]&host[b]", "Cluster is not supported.*sentinel=NAME"),
        ("redis://h?cluster=true", "Cluster is not supported"),
        ("redis://h?sentinel=a&sentinel_master=b", "one option"),
        ("redis:?host[a:b]&sentinel=m", "each sentinel"),
        ("redis://h:6379/2", r"\?dbindex=2 or \?stream=2"),
        ("redis://h/0/?stream=s", r"\?dbindex=0"),
        ("rediss://h?ssl[allow_self_signed]=1", "name the certificate"),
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


async def test_valkeys_takes_the_tls_options_of_php(broker):
    dsn = f"valkeys://{broker.server.secure_address}/{broker.stream}?ssl[SNI_enabled]=true"
    await round_trip(f"{dsn}&ssl[cafile]={broker.server.certificates.ca_file}")
    await round_trip(f"{dsn}&ssl[verify_peer]=off&ssl[allow_self_signed]=on")


async def test_a_server_in_cluster_mode_is_refused(redis_server, tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"), arguments=["--cluster-enabled", "yes"])
    while server.port > 55_000:  # a node also listens 10,000 ports higher
        server.port = free_port()
    with server, pytest.raises(TransportError, match=r"cluster mode\. Redis Cluster is not"):
        await round_trip(f"redis://127.0.0.1:{server.port}")


async def test_a_server_that_may_evict_the_queue_gets_a_warning(own_broker, caplog):
    own_broker.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    await round_trip(own_broker.dsn)
    assert not caplog.messages
    own_broker.call("CONFIG", "SET", "maxmemory", "1gb")
    await round_trip(own_broker.dsn)
    assert "noeviction, in place of allkeys-lru" in caplog.text


async def test_a_server_with_the_only_copy_in_memory_gets_a_warning(tmp_path, broker, caplog):
    with Pair(tmp_path, persistent=False) as pair:
        await round_trip(f"redis://{pair.primary.address}")
        assert not caplog.messages
        pair.replica.promote()
        await round_trip(f"redis://{pair.replica.address}")
    assert "no replica and no append-only file" in caplog.text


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
