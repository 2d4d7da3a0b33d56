"""What a purge does between its steps."""

import struct
import subprocess

import pytest
import trio

from tests.support.brokers import assert_counts, notes


@pytest.fixture
async def transport(broker):
    async with broker.open() as transport:
        yield transport


async def test_a_purge_leaves_no_sender_its_log_to_write_out(broker, transport):
    await transport.send_many(notes(5000))
    uncopied = []

    def look(count):
        """The log's index has how many frames there are, and how many are in the file."""
        # Closing it in this process would drop SQLite's locks.
        header = subprocess.check_output(["head", "-c", "100", f"{broker.path}-shm"])
        frames, copied = struct.unpack("=16xI76xI", header)
        uncopied.append(frames - copied)

    await transport._purge(None, look)
    assert len(uncopied) == 5
    assert max(uncopied) <= 1  # a log that starts again gets a stamp


async def test_a_purge_that_is_cancelled_logs_how_many_it_had_removed(
    transport, caplog, monkeypatch
):
    def cancel(db):
        token.run_sync_soon(scope.cancel)

    await transport.send_many(notes(2500))
    token = trio.lowlevel.current_trio_token()
    monkeypatch.setattr("nexus_trio.transports.sqlite.connection.Connection.checkpoint", cancel)
    with trio.CancelScope() as scope:
        await transport.purge()
    monkeypatch.undo()
    assert caplog.messages == ["The purge had removed at least 1000 when it was stopped"]
    await assert_counts(transport, ready=1500)
