"""A file that is restored, moved or deleted under running processes, or after they were killed."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import trio

from nexus_trio import TransportError
from nexus_trio.transports.sqlite import connection, file, thread
from tests.support.brokers import PATIENCE, PLENTY, Note, Sqlite, notes, numbers, take
from tests.support.processes import wait_until

COUNT = 3000
ALL = list(range(COUNT))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(file, "_SETTLE_SECONDS", 0.02)
    monkeypatch.setattr(file, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(thread, "_IDLE_SECONDS", 0.05)


@pytest.fixture
def backup(tmp_path):
    (tmp_path / "backup").mkdir()
    return Sqlite(tmp_path / "backup")


async def fill(broker):
    async with broker.open() as transport:
        await transport.send_many(notes(COUNT))


async def drain(transport):
    seen = []
    while batch := await transport.get(500, PLENTY):
        assert not await transport.ack(batch)
        seen += batch
    return numbers(seen)


async def contents(broker):
    async with broker.open() as transport:
        assert broker.sql("PRAGMA integrity_check") == [("ok",)]
        return await drain(transport)


@contextmanager
def worker_process(broker, count):
    """It has settled `count` messages and sent number -1. At the end it is killed."""
    script = Path(__file__).with_name("peer.py")
    command = [sys.executable, script, "work_until_killed", broker.dsn, str(count)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == [b"started\n", b"done\n"]
            yield process
        finally:
            process.kill()


# Ways to make a backup of COUNT messages


async def copy_while_closed(broker, backup):
    shutil.copy(broker.path, backup.path)


async def another_queue(broker, backup):
    await fill(backup)


async def vacuum_into(broker, backup):
    if sqlite3.sqlite_version_info < (3, 27):
        pytest.skip("this SQLite has no VACUUM INTO")
    broker.sql("VACUUM INTO ?", str(backup.path))


async def backup_api(broker, backup):
    with closing(sqlite3.connect(broker.path)) as db, closing(sqlite3.connect(backup.path)) as to:
        db.backup(to)


# Ways to restore it. Other programs do it, because closing the file would drop our locks on it.


def shell(script):
    def restore(backup, broker):
        subprocess.run(["sh", "-ec", script, "sh", backup.path, broker.path], check=True)

    return pytest.param(restore, id=script)


RESTORES = [shell("mv $1 $2"), shell("cp $1 $2"), shell("cp -p $1 $2"), shell("rm $2; cp $1 $2")]


@pytest.mark.parametrize("first", ["worker", "newcomer", "closing"])
@pytest.mark.parametrize("restore", RESTORES[:3])
@pytest.mark.parametrize("make", [copy_while_closed, another_queue, vacuum_into, backup_api])
async def test_a_backup_that_is_restored_under_a_worker_is_whole(
    broker, backup, make, restore, first
):
    await fill(broker)
    if make is copy_while_closed:
        await make(broker, backup)
    async with broker.open() as worker, broker.open() as idle_sender:
        if make is not copy_while_closed:
            await make(broker, backup)
        assert await drain(worker) == ALL
        await idle_sender.send(Note(-1))
        held = await take(worker, 1)
        restore(backup, broker)
        with trio.fail_after(PATIENCE):
            if first == "newcomer":
                async with broker.open() as newcomer:
                    assert (await newcomer.statistics()).ready == COUNT
            if first != "closing":
                assert await worker.ack(held) == held
                await idle_sender.send(Note(COUNT))
    assert await contents(broker) == ALL + [COUNT] * (first != "closing")


@pytest.mark.parametrize("restore", RESTORES)
@pytest.mark.parametrize("killed", ["before", "after"])
async def test_a_backup_is_whole_though_a_killed_worker_left_its_log(
    broker, backup, restore, killed, caplog
):
    await fill(broker)
    await copy_while_closed(broker, backup)
    with worker_process(broker, COUNT) as process:
        process.send_signal(signal.SIGSTOP)
        if killed == "after":
            restore(backup, broker)
    if killed == "before":
        restore(backup, broker)
    assert await contents(broker) == ALL
    assert "was renamed to" in caplog.text


@pytest.mark.parametrize("restore", RESTORES[:2])
async def test_a_backup_is_whole_after_the_log_has_started_again(
    broker, backup, restore, monkeypatch
):
    monkeypatch.setattr(connection, "LONG_LOG", 50_000)
    async with broker.open() as worker:
        await worker.send_many(notes(COUNT))
        broker.sql("PRAGMA wal_checkpoint(TRUNCATE)")
        subprocess.run(["cp", broker.path, backup.path], check=True)
        assert await drain(worker) == ALL
        await worker.send(Note(-1))
        restore(backup, broker)
        assert await drain(worker) == ALL


@pytest.mark.parametrize("restore", [*RESTORES[:2], None])
async def test_a_log_that_started_again_unnoticed_is_still_known(broker, backup, restore):
    await fill(broker)
    await copy_while_closed(broker, backup)
    with worker_process(broker, 1000) as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        for statement in ("CREATE TABLE mine (a)", "DROP TABLE mine"):
            broker.sql("PRAGMA wal_checkpoint")
            broker.sql(statement)
    if restore:
        restore(backup, broker)
    assert await contents(broker) == (ALL if restore else [*ALL[1000:], -1])


@pytest.mark.parametrize("restore", RESTORES[:2])
async def test_a_backup_is_whole_after_the_file_has_shrunk(broker, backup, restore):
    """VACUUM and VACUUM INTO both give the schema cookie its next value."""
    async with broker.open() as worker:
        await worker.send_many([Note(number, "x" * 20_000) for number in range(300)])
        await worker.ack(await take(worker, 299))
        await vacuum_into(broker, backup)
        await worker.ack(await take(worker, 1))
        with trio.fail_after(PATIENCE):
            while broker.sql("PRAGMA freelist_count") != [(0,)]:
                await worker.wait(0.01)
        await worker.send(Note(-1))
        restore(backup, broker)
    assert await contents(broker) == [299]


async def test_a_newcomer_waits_for_a_frozen_process_to_let_go(broker, backup):
    await fill(backup)
    with worker_process(broker, 0) as process:
        process.send_signal(signal.SIGSTOP)
        os.replace(backup.path, broker.path)
        with trio.move_on_after(0.2) as waiting:
            await contents(broker)
        assert waiting.cancelled_caught
        process.send_signal(signal.SIGCONT)
        assert await contents(broker) == ALL


async def test_a_copy_that_is_still_being_written_is_left_alone(broker, backup, monkeypatch):
    await fill(backup)
    async with broker.open() as worker:
        monkeypatch.setattr(file, "_SETTLE_SECONDS", PATIENCE)
        os.truncate(broker.path, 0)
        with trio.move_on_after(0.2):
            await worker.send(Note(-1))
        assert broker.path.stat().st_size == 0
        subprocess.run(["cp", backup.path, broker.path], check=True)
        monkeypatch.setattr(file, "_SETTLE_SECONDS", 0)
        assert await drain(worker) == ALL


async def test_a_backup_of_format_1_that_sqlite_restores_is_upgraded(broker):
    async with broker.open() as worker:
        with (
            closing(sqlite3.connect(":memory:")) as old,
            closing(sqlite3.connect(broker.path)) as to,
        ):
            old.executescript(Path(__file__).with_name("format_1.sql").read_text())
            old.backup(to)
        with pytest.raises(TransportError):
            await worker.get(10, PLENTY)
        assert numbers(await take(worker, 5)) == [2, 4, 5, 6, 7]


async def test_a_link_that_is_pointed_at_another_file_is_followed(broker, backup, tmp_path):
    await fill(backup)
    broker.path.symlink_to(first := tmp_path / "first.db")
    async with broker.open() as worker:
        await worker.send(Note(-1))
        broker.path.unlink()
        broker.path.symlink_to(backup.path)
        assert await drain(worker) == ALL
    os.replace(first, broker.path)
    assert await contents(broker) == [-1]


# A log that does belong to its file


@pytest.mark.parametrize(
    "script",
    ["cp -a $1/queue.db* $2", "cp $1/queue.db $1/queue.db-wal $2", "mv $1/queue.db* $2"],
)
async def test_a_killed_workers_file_keeps_its_log_when_they_travel_together(
    broker, backup, script
):
    await fill(broker)
    with worker_process(broker, 1000):
        pass
    subprocess.run(["sh", "-ec", script, "sh", broker.path.parent, backup.path.parent], check=True)
    assert await contents(backup) == [*ALL[1000:], -1]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("replace", RESTORES)
async def test_a_killed_workers_file_keeps_its_log_when_a_copy_of_itself_replaces_it(
    broker, backup, replace, checkpointed, caplog
):
    await fill(broker)
    with worker_process(broker, 1000):
        if checkpointed:
            broker.sql("PRAGMA wal_checkpoint")
    shutil.copy(broker.path, backup.path)
    replace(backup, broker)
    assert await contents(broker) == [*ALL[1000:], -1]
    assert not caplog.text


async def test_a_backup_from_before_a_change_of_the_schema_is_no_such_copy(broker, backup):
    """VACUUM INTO gave it the cookie that the change then gave the file."""
    await fill(broker)
    with worker_process(broker, 1000):
        await vacuum_into(broker, backup)
        broker.sql("CREATE TABLE mine (a)")
        broker.sql("DELETE FROM nexus_messages")
    os.replace(backup.path, broker.path)
    assert await contents(broker) == [*ALL[1000:], -1]


@pytest.mark.parametrize("other", ["-wal", "-shm", "-owner"])
async def test_a_folder_that_is_unpacked_onto_its_old_inodes_keeps_its_log(broker, other):
    """A file system gives out the numbers that were just freed, in whatever order files come."""
    await fill(broker)
    with worker_process(broker, 1000):
        pass
    one, two, spare = broker.path, Path(f"{broker.path}{other}"), broker.path.with_name("spare")
    held = {path: path.read_bytes() for path in (one, two)}
    for source, target in ((one, spare), (two, one), (spare, two)):
        source.rename(target)
    for path, content in held.items():
        path.write_bytes(content)
    assert await contents(broker) == [*ALL[1000:], -1]


async def test_what_the_application_does_to_its_own_tables_disowns_no_log(broker, caplog):
    await fill(broker)
    with worker_process(broker, 1000):
        for statement in ("CREATE TABLE mine (a)", "VACUUM", "PRAGMA wal_checkpoint"):
            broker.sql(statement)
    assert await contents(broker) == [*ALL[1000:], -1]
    assert not caplog.text


# A file that goes away


@pytest.mark.parametrize("script", ["mv $1/queue.db $2", "mv $1/queue.db* $2"])
async def test_a_file_that_is_moved_away_has_all_that_was_sent(broker, backup, script):
    async with broker.open() as sender:
        await sender.send_many(notes(COUNT))
        folders = broker.path.parent, backup.path.parent
        subprocess.run(["sh", "-ec", script, "sh", *folders], check=True)
        await sender.send(Note(-1))
    assert (await contents(backup), await contents(broker)) == (ALL, [-1])


async def test_the_log_of_a_file_that_was_moved_after_a_kill_is_kept(broker, backup):
    with worker_process(broker, 0):
        pass
    os.replace(broker.path, backup.path)
    assert await contents(broker) == []
    with worker_process(broker, 0):  # a second log that is renamed does not replace the first
        broker.path.unlink()
    assert await contents(broker) == []
    os.replace(f"{broker.path}-wal.1", f"{backup.path}-wal")
    assert await contents(backup) == [-1]


@pytest.mark.parametrize("endings", ["wal", "shm", "owner", "wal shm", "wal shm owner"])
async def test_deleting_what_lies_beside_an_open_file_loses_nothing(broker, endings):
    async with broker.open() as first:
        await first.send_many(notes(COUNT))
        for ending in endings.split():
            os.unlink(f"{broker.path}-{ending}")
        async with broker.open() as second:
            await second.send(Note(COUNT))
            await first.send(Note(COUNT + 1))
    assert await contents(broker) == [*ALL, COUNT, COUNT + 1]


async def test_an_idle_sender_puts_its_log_into_a_file_that_was_moved_away(broker, backup, caplog):
    async with broker.open() as sender:
        await sender.send(Note(1))
        os.replace(broker.path, backup.path)
        wait_until(lambda: sender._database._file is None)
        await sender._database._thread.run(lambda: None)  # it has finished closing
        assert not broker.path.exists()
    assert "deleted or replaced" in caplog.text
    assert await contents(backup) == [1]
