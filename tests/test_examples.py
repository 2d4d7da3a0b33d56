"""examples/order_service.py, as a real process."""

import http.client
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.processes import PATIENCE, wait_until

SERVICE = Path(__file__).parents[1] / "examples/order_service.py"


@contextmanager
def start(folder, *args):
    log = folder / "log"
    command = [sys.executable, SERVICE, "0", *args]
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            wait_until(lambda: "Running on" in log.read_text() or process.poll(), "the server")
            assert process.poll() is None, log.read_text()
            yield process, int(re.search(r"127\.0\.0\.1:(\d+)", log.read_text())[1])
        finally:
            process.kill()


def post(port, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST", "/orders", body)
        return connection.getresponse().status


def order(number, **changes):
    fields = {"order_id": f"A{number}", "customer": f"c{number % 2}", "cents": number}
    return json.dumps(fields | changes)


def query(path, sql):
    with closing(sqlite3.connect(path, timeout=PATIENCE)) as db:
        return db.execute(sql).fetchall()


def recorded(folder):
    return query(folder / "shop.db", "SELECT order_id, cents FROM orders ORDER BY cents")


def queued(folder):
    return query(folder / "queue.db", "SELECT count(*) FROM nexus_messages")[0][0]


def test_every_accepted_order_is_recorded_once_across_a_restart(tmp_path):
    with start(tmp_path) as (process, port):
        count = 0
        while count < 10 or queued(tmp_path) < 40:  # seconds of work, so the stop comes midway
            count += 1
            for _ in range(2 if count % 3 == 0 else 1):
                assert post(port, order(count)) == 202
            if count == 3:
                wait_until(lambda: recorded(tmp_path), "the first order")
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert "The worker has stopped: the server has stopped" in (tmp_path / "log").read_text()
    assert 0 < len(recorded(tmp_path)) < count

    with start(tmp_path) as (process, port):
        assert post(port, order(1)) == 202
        wait_until(lambda: not queued(tmp_path), "an empty queue")
    assert recorded(tmp_path) == [(f"A{n}", n) for n in range(1, count + 1)]
    assert query(tmp_path / "queue.db", "SELECT error FROM nexus_failed") == []


def test_an_order_is_in_the_queue_by_the_time_it_is_accepted(tmp_path):
    with start(tmp_path) as (process, port):
        assert post(port, order(1)) == 202
        process.kill()
    assert queued(tmp_path) or recorded(tmp_path)


def test_bad_and_big_requests_are_refused_and_the_service_goes_on(tmp_path):
    bad = [b"", b"{", b"[]", b'{"order_id": "\xff"}', order(1, cents=-1), order(1, cents=2**64)]
    with start(tmp_path) as (_, port):
        assert [post(port, body) for body in bad] == [400] * len(bad)
        assert post(port, order(1) + " " * 20_000) == 413
        assert post(port, order(2)) == 202
        wait_until(lambda: not queued(tmp_path), "an empty queue")
    assert recorded(tmp_path) == [("A2", 2)]


def test_a_worker_that_stops_takes_the_server_with_it(tmp_path):
    with start(tmp_path, "--limit", "2") as (process, port):
        assert post(port, order(1)) == 202
        assert process.wait(PATIENCE) == 0
    assert "The worker has stopped: 2 messages" in (tmp_path / "log").read_text()
    assert recorded(tmp_path) == [("A1", 1)]
