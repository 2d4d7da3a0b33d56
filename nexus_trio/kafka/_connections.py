"""Two repairs to aiokafka's connections, for both these clients and the Kafka transport."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def keep_passwords_out_of_the_log() -> None:
    """Call this before making a client. Calling it again changes nothing."""
    logging.getLogger("aiokafka.conn").addFilter(_hide_credentials)


def _hide_credentials(record: logging.LogRecord) -> bool:
    """At DEBUG, aiokafka logs each request whole, and a login request holds the password."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            "SaslAuthenticate(...)" if type(arg).__name__.startswith("SaslAuthenticate") else arg
            for arg in record.args
        )
    return True


def network_of(client: Any) -> Any:
    """The `AIOKafkaClient` that holds the connections of a producer, consumer or admin client."""
    return getattr(client, "client", None) or client._client


@contextmanager
def aborting_sockets(client: Any) -> Iterator[None]:
    """Goes around stopping `client`. A polite close waits for the broker, which may be gone."""
    connections = network_of(client)._conns.values()
    # Noted first, since a connection forgets its writer as soon as it begins to close.
    writers = {connection._writer for connection in connections}
    try:
        yield
    finally:
        for connection in list(connections):
            writers.add(connection._writer)
            connection.close()
        for writer in writers - {None}:
            writer.transport.abort()
