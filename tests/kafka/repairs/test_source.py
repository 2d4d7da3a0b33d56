"""The repairs lean on aiokafka's private parts, so a change to those needs a reader."""

import hashlib
from pathlib import Path

import aiokafka
import pytest

#: A file of aiokafka's, its digest when the repairs were last read against it, and those repairs.
READ = [
    ("admin/client.py", "08c70e31", "_repairs/admin.py"),
    ("client.py", "87089b71", "_repairs/network.py"),
    ("conn.py", "bf70018d", "_repairs/connection.py"),
    (
        "consumer/consumer.py",
        "842db228",
        "_repairs/consumer.py, _repairs/lifetime.py and _prefetched.py",
    ),
    (
        "consumer/fetcher.py",
        "0f3cafd4",
        "_repairs/fetcher.py, _repairs/batches.py and _prefetched.py",
    ),
    (
        "consumer/group_coordinator.py",
        "c9c72a3b",
        "_repairs/coordinator.py and _repairs/lifetime.py",
    ),
    ("consumer/subscription_state.py", "1fe3b1b5", "_repairs/fetcher.py and _prefetched.py"),
    ("producer/message_accumulator.py", "8c0aa6f2", "_repairs/producer.py and _send_queue.py"),
    ("producer/producer.py", "ff386e42", "_repairs/producer.py and producer.py"),
    ("producer/sender.py", "e5b7fbdb", "_repairs/producer.py"),
    ("producer/transaction_manager.py", "b9e0ec76", "_repairs/producer.py"),
    ("protocol/commit.py", "fa4e8e24", "_repairs/coordinator.py and _repairs/admin.py"),
    ("protocol/fetch.py", "c21ba3a9", "_repairs/fetcher.py"),
    ("protocol/metadata.py", "e51ef8fd", "_repairs/topics.py"),
    ("protocol/offset.py", "8ce50d88", "_repairs/admin.py"),
    ("record/default_records.py", "81e9ddec", "_repairs/batches.py"),
    ("record/memory_records.py", "2991e42e", "_repairs/batches.py"),
]


@pytest.mark.parametrize(("file", "digest", "ours"), READ, ids=[row[0] for row in READ])
def test_aiokafka_is_as_the_repairs_know_it(file, digest, ours):
    source = (Path(aiokafka.__file__).parent / file).read_text(encoding="utf-8")
    assert hashlib.sha256(source.encode()).hexdigest()[:8] == digest, (
        f"aiokafka {aiokafka.__version__} has changed {file}. Check that {ours} in "
        "nexus_trio/kafka still fit it and are still needed, and then update the digest."
    )
