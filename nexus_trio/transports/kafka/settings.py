"""From a `kafka://` DSN to aiokafka's arguments."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import unquote

import attrs
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from ..._util.errors import ConfigurationError
from ...messenger.transport import MAX_MESSAGE_SIZE
from ..dsn import Converter, Dsn, parse_bool, parse_choice, parse_name, parse_seconds, parse_size
from ..tls import client_context

_EXAMPLE = "kafka://host:9092/topic?group=name"
_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")

# Where aiokafka's own defaults would lose messages, or be slow to hand partitions over.
_DEFAULTS = {
    "auto_offset_reset": "earliest",
    "isolation_level": "read_committed",
    "client_id": "nexus-trio",
    "heartbeat_interval_ms": 500,
    "session_timeout_ms": 10_000,
    "max_poll_interval_ms": 300_000,
    "max_batch_size": 256 * 2**10,
    "max_request_size": 100 * 2**20,  # as much as a broker takes by default
    "fetch_max_bytes": 4 * 2**20,
}
_FIXED = {"enable_auto_commit": False, "enable_idempotence": True, "acks": "all"}
_NOT_OURS = {
    "self", "topics", "loop", "api_version", "bootstrap_servers", "transactional_id",
    "transaction_timeout_ms", "auto_commit_interval_ms", "key_serializer", "value_serializer",
    "key_deserializer", "value_deserializer",
}  # fmt: skip
_CHOICES = {
    "auto_offset_reset": ("earliest", "latest"),
    "isolation_level": ("read_committed", "read_uncommitted"),
    "compression_type": ("gzip", "snappy", "lz4", "zstd"),
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl_mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "GSSAPI", "OAUTHBEARER"),
}
_OBJECTS = {
    "ssl_context", "sasl_oauth_token_provider", "partitioner", "partition_assignment_strategy",
    "metrics_collector",
}  # fmt: skip


@attrs.frozen
class Settings:
    topic: str
    group: str | None
    failed_topic: str
    drain_timeout: float
    require_topic_id: bool
    max_message_size: int
    client: Mapping[str, Any] = attrs.field(repr=False)

    @classmethod
    def from_dsn(cls, dsn: Dsn) -> Self:
        if "@" in dsn.authority:
            raise ConfigurationError(
                "kafka:// takes credentials as options: "
                "?security_protocol=SASL_SSL&sasl_plain_username=...&sasl_plain_password=..."
            )
        hosts, topic = dsn.authority.split(","), unquote(dsn.path[1:])
        if not all(map(_is_address, hosts)) or not _TOPIC.fullmatch(topic):
            raise ConfigurationError(f"expected brokers and one topic, as in {_EXAMPLE}")
        given = dsn.options(**_converters())
        group = given.pop("group", given.pop("group_id", None))
        failed_topic = given.pop("failed_topic", f"{topic}.{group}.failed")
        if not _TOPIC.fullmatch(failed_topic) or failed_topic == topic:
            raise ConfigurationError(
                f"{failed_topic!r} cannot be the failed topic; name another with ?failed_topic="
            )
        drain_timeout = given.pop("drain_timeout", 25)
        require_id = given.pop("require_topic_id", True)
        max_message_size = given.pop("max_message_size", MAX_MESSAGE_SIZE)

        # The group must wait for a member that drains, and a join must outlast that wait.
        rebalance_ms = given.setdefault("rebalance_timeout_ms", int(drain_timeout * 1000) + 5000)
        given.setdefault("request_timeout_ms", max(40_000, rebalance_ms + 5000))
        drain_timeout = min(drain_timeout, 0.9 * rebalance_ms / 1000)
        client = {**_DEFAULTS, **_secured(given), **_FIXED, "bootstrap_servers": hosts}
        return cls(topic, group, failed_topic, drain_timeout, require_id, max_message_size, client)

    @property
    def brokers(self) -> str:
        return ",".join(self.client["bootstrap_servers"])

    @property
    def membership_timeout(self) -> float:
        """The shortest silence, in seconds, after which a member may lose its partitions."""
        names = ("session_timeout_ms", "rebalance_timeout_ms", "max_poll_interval_ms")
        return float(min(self.client[name] for name in names) / 1000)

    @property
    def lease(self) -> float:
        """The rest of the timeout is how long one heartbeat serves as proof of membership."""
        return 0.8 * self.membership_timeout

    def make(self, kind: Any, **changes: Any) -> Any:
        """One of the repaired clients, with those of the options that its aiokafka class takes."""
        known = inspect.signature(kind.__base__).parameters
        options = {name: value for name, value in self.client.items() if name in known}
        try:
            return kind(**{**options, **changes})
        except ValueError as error:
            raise ConfigurationError(f"kafka://: {error}") from None

    def start_in(self, offsets: range) -> int:
        """Where a group that has committed nothing begins."""
        return offsets.stop if self.client["auto_offset_reset"] == "latest" else offsets.start

    def require_group(self) -> str:
        if self.group is None:
            raise ConfigurationError(f"this needs a consumer group, as in {_EXAMPLE}")
        return self.group


def _is_address(text: str) -> bool:
    match = _HOST.fullmatch(text)
    return match is not None and int(match[2] or 0) < 2**16


def _secured(given: dict[str, Any]) -> dict[str, Any]:
    """aiokafka ignores credentials and certificates that its protocol does not call for."""
    protocol = given.get("security_protocol", "PLAINTEXT")
    for prefix, part in [("sasl_", "SASL"), ("ssl_", "SSL")]:
        if part not in protocol and (unused := [n for n in given if n.startswith(prefix)]):
            raise ConfigurationError(
                f"{unused[0]} has no effect with security_protocol={protocol}; "
                "set security_protocol too, such as SASL_SSL"
            )
    ca_file = given.pop("ssl_cafile", None)
    if "SSL" in protocol and "ssl_context" not in given:
        try:
            given["ssl_context"] = client_context(ca_file=ca_file)
        except OSError as error:
            raise ConfigurationError(f"cannot read ssl_cafile {ca_file}: {error}") from None
    return given


def _converters() -> dict[str, Converter]:
    known: dict[str, Converter] = {
        "group": parse_name,
        "failed_topic": parse_name,
        "drain_timeout": parse_seconds,
        "require_topic_id": parse_bool,
        "max_message_size": parse_size,
        "ssl_cafile": str,
    }
    for client in (AIOKafkaConsumer, AIOKafkaProducer, AIOKafkaAdminClient):
        for name, parameter in inspect.signature(client).parameters.items():
            if name not in _NOT_OURS:
                known[name] = _converter(name, parameter.default)
    return known


def _converter(name: str, default: object) -> Converter:
    if name in _FIXED:
        return lambda value: _require_safe(name, value)
    if name in _CHOICES:
        return parse_choice(*_CHOICES[name])
    if name in _OBJECTS:
        return _require_object
    if isinstance(default, bool):
        return parse_bool
    if isinstance(default, int) or name.endswith(("_ms", "_records")):
        return _parse_count
    return str if "password" in name else parse_name


def _parse_count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", str(value)) or int(str(value)) >= 2**31:
        raise ValueError(f"expected a whole number from 0 to {2**31 - 1}, not {value!r}")
    return int(str(value))


def _require_safe(name: str, value: object) -> object:
    safe = str(_FIXED[name]).lower()
    if {"-1": "all", "0": "false", "1": "true"}.get(text := str(value).lower(), text) != safe:
        raise ValueError(f"anything but {safe} could lose or reorder messages")
    return value


def _require_object(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("it is an object, so pass it in options={...}")
    return value
