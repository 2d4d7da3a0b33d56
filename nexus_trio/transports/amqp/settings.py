"""`amqp[s]://user:password@host:port/vhost/exchange`, as Symfony reads it."""

import re
import ssl
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import unquote, unquote_plus

import attrs

from ..._util.errors import ConfigurationError
from ...messenger.transport import MAX_MESSAGE_SIZE
from ..dsn import (
    Converter,
    Dsn,
    meaningless,
    parse_bool,
    parse_choice,
    parse_name,
    parse_seconds,
    parse_size,
    parse_whole,
)
from ..tls import client_context
from . import options as o

_YEAR_SECONDS = 365 * 24 * 3600
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*))(?::(\d{1,5}))?", re.ASCII)
_BINDING: dict[str, Converter] = {"binding_keys": o.texts, "binding_arguments": o.table}
_BINDINGS = o.listed(o.group(key=str, arguments=o.table))
_QUEUES = o.named(
    o.group(**_BINDING, bindings=_BINDINGS, flags=o.queue_flags, arguments=o.arguments)
)
_TLS: dict[str, Converter] = {"cacert": str, "cert": str, "key": str, "verify": parse_bool}
_TIMEOUTS = ("connect_timeout", "confirm_timeout", "rpc_timeout")
_IGNORED_IN_DELAY = ("arguments", "daily_delay_queues", "exchange_name", "granularity")
_IGNORED = (
    "channel_max", "frame_max", "persistent", "prefetch_count", "read_timeout", "retry",
    "write_timeout", *(f"delay[{name}]" for name in _IGNORED_IN_DELAY),
)  # fmt: skip
_OPTIONS: dict[str, Converter] = {
    "host": parse_name,
    "port": parse_whole,
    "vhost": parse_name,
    "user": str,
    "login": str,
    "password": str,
    "sasl_method": lambda value: parse_choice("0", "1", "plain", "external")(str(value).lower()),
    "connection_name": parse_name,
    "heartbeat": parse_whole,
    "auto_setup": lambda value: value != "" and parse_bool(value),
    "exchange": o.group(
        name=o.entity, type=parse_name, default_publish_routing_key=str, flags=parse_whole,
        arguments=o.table, bindings=o.named(o.group(**_BINDING)),
    ),
    "queues": lambda value: {} if value in (False, "false", "0") else _QUEUES(value),
    "delay": o.group(queue_name_pattern=parse_name),
    **dict.fromkeys(_TIMEOUTS, parse_seconds),
    **dict.fromkeys(_IGNORED, meaningless),
    # Ours.
    "only_queues": o.names,
    # To renew sooner does no harm, but a queue that is told a huge timeout stops answering.
    "consumer_timeout": lambda text: min(parse_seconds(text), _YEAR_SECONDS),
    "max_message_size": parse_size,
}  # fmt: skip


@attrs.frozen
class Settings:
    host: str
    port: int
    vhost: str
    user: str
    password: str = attrs.field(repr=False)
    tls: ssl.SSLContext | None
    external_login: bool
    exchange: Mapping[str, Any]
    #: All that are set up, with their options.
    queues: Mapping[str, Mapping[str, Any]]
    #: Those that are consumed and counted.
    consumed: list[str]
    delay: Mapping[str, Any] = {}
    auto_setup: bool = True
    connection_name: str = "nexus-trio"
    heartbeat: int = 15
    connect_timeout: float = 10
    rpc_timeout: float = 10
    confirm_timeout: float = 30
    consumer_timeout: float = 1800
    max_message_size: int = MAX_MESSAGE_SIZE

    @property
    def lease(self) -> float:
        """RabbitMQ gives a silent client up after two heartbeat timeouts at the soonest.

        So an answer is good for a lease and a half. A delivery must not reach `consumer_timeout`
        in that time either, and none is confirmed that has used three quarters of it.
        """
        return min(self.heartbeat, self.consumer_timeout / 8)

    def has_competing_consumers(self, queue: str) -> bool:
        """Whether it is certain to have no single active consumer. Only declaring it shows that."""
        options = self.queues[queue]
        declared = self.auto_setup and not options.get("flags", 0) & o.PASSIVE
        return declared and not options.get("arguments", {}).get("x-single-active-consumer")

    @classmethod
    def from_dsn(cls, dsn: Dsn) -> Self:
        login, _, address = dsn.authority.rpartition("@")
        match = _ADDRESS.fullmatch(address)
        # The second is a password with a bare "/" in it, whose rest would be shown as a name.
        if match is None or ("@" in dsn.path and ":" in dsn.authority and not login):
            raise ConfigurationError(
                f"expected {dsn.scheme}://user:password@host:port/vhost/exchange "
                "(in a password, write / as %2F and ? as %3F)"
            )
        given = _read_options(dsn)
        secure = dsn.scheme == "amqps"
        vhost, name, *_ = [*dsn.path.strip("/").split("/"), ""]
        try:
            name = o.entity(name or "messages")
        except ValueError as error:
            raise ConfigurationError(f"the DSN's exchange is wrong: {error}") from None
        port = given.get("port", int(match[3] or (5671 if secure else 5672)))
        if not 0 < port < 2**16 or given.get("heartbeat", 0) >= 2**16 - 1:
            raise ConfigurationError("the DSN's port or heartbeat is out of range")

        queues = given.get("queues", {name: {}})
        consumed = list(dict.fromkeys(given.get("only_queues") or queues))
        if "" in queues:
            raise ConfigurationError("each of the DSN's queues needs a name")
        if unknown := [each for each in consumed if each not in queues]:
            raise ConfigurationError(
                f"the DSN has no queue {unknown[0]!r}; its queues are: {', '.join(queues)}"
            )
        for queue in consumed:
            if (ms := queues[queue].get("arguments", {}).get("x-consumer-timeout", 0)) > 0:
                given["consumer_timeout"] = min(ms / 1000, given.get("consumer_timeout", 1800))
        user, has_password, password = login.partition(":")
        plain = {f.name for f in attrs.fields(cls) if f.default is not attrs.NOTHING}
        return cls(
            host=given.get("host") or match[1] or match[2] or "localhost",
            port=port,
            vhost=given.get("vhost", unquote_plus(vhost) or "/"),
            user=unquote(user) or given.get("login", given.get("user", "guest")),
            password=unquote(password) if has_password else given.get("password", "guest"),
            tls=_tls_context(given) if secure else None,
            external_login=given.get("sasl_method") in ("1", "external"),
            exchange={"name": name, **given.get("exchange", {})},
            queues=queues,
            consumed=consumed,
            **{option: given[option] for option in plain & given.keys()},
        )


def _read_options(dsn: Dsn) -> dict[str, Any]:
    query = o.nest(dsn.query)
    for name in _IGNORED_IN_DELAY:
        if isinstance(query.get("delay"), dict) and name in query["delay"]:
            query[f"delay[{name}]"] = query["delay"].pop(name)
    known = {**_OPTIONS, **(_TLS if dsn.scheme == "amqps" else dict.fromkeys(_TLS, meaningless))}
    # To Symfony these mean "wait for ever", which would leave a worker alive and idle.
    for name in (*_TIMEOUTS, "heartbeat"):
        if str(query.get(name)) in ("", "0", "0.0"):
            known[name] = meaningless
    return attrs.evolve(dsn, query=query).options(**known)


def _tls_context(given: Mapping[str, Any]) -> ssl.SSLContext:
    try:
        return client_context(
            ca_file=given.get("cacert") or None,
            certificate=given.get("cert") or None,
            key=given.get("key") or None,
            verify=given.get("verify", True),
        )
    except OSError as error:
        raise ConfigurationError(f"cannot load the DSN's cacert, cert or key: {error}") from None
