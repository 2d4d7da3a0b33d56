"""A lone blocking send is written in the caller's thread, and keeps the usual promises."""

import json
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from nexus_trio import Producer, TransportError
from nexus_trio.transports.redis.shortcut import Outcome, Shortcut
from tests.support.brokers import Note, notes
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.redis_server import PASSWORD, SERVICE, USER, RedisServer, SentinelServer

SENT, UNSENT, UNCONFIRMED = Outcome


@pytest.fixture
def outcomes(monkeypatch):
    """Of the sends that take the short cut. One that is under way or has failed has `None`."""
    found, send = [], Shortcut.send

    def noting(*args):
        found.append(None)
        found[-1] = send(*args)
        return found[-1]

    monkeypatch.setattr(Shortcut, "send", noting)
    return found


@contextmanager
def connected(dsn, outcomes, **options):
    """A producer whose next send takes the short cut."""
    with Producer(dsn, **options) as producer:
        # A short cut that is slow to connect is given up for a while.
        wait_until(lambda: producer.send(Note(0)) and outcomes, "the short cut")
        assert outcomes == [SENT]
        outcomes.clear()
        yield producer


@pytest.fixture
def proxy(broker):
    with Proxy(broker.server.port) as proxy:
        proxy.dsn = broker.dsn.replace(broker.server.address, proxy.address)
        yield proxy


@pytest.fixture
def other(redis_server, tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def stored(broker, server=None):
    """The numbers in the stream, apart from those of `connected`."""
    entries = (server or broker.server).call("XRANGE", broker.stream, "-", "+")
    bodies = (json.loads(json.loads(fields[1])["body"]) for _, fields in entries)
    return [each["number"] for each in bodies if each["number"]]


def test_it_writes_what_the_usual_way_does(broker, outcomes):
    with Producer(broker.dsn) as producer:
        ids = [producer.send(Note(1), key="a", headers={"b": "c"}) for _ in range(2)]
        producer.send(Note(2), delay=600)
        producer.send(Note(0, "x" * 100_000))
    assert outcomes == [SENT, SENT]
    usual, short, _ = (json.loads(f[1]) for _, f in broker.call("XRANGE", broker.stream, "-", "+"))
    assert [usual.pop("nexus_id"), short.pop("nexus_id")] == ids
    assert usual.pop("nexus_sent_at") <= short.pop("nexus_sent_at")
    assert usual == short
    assert broker.call("ZCARD", f"{broker.stream}__queue") == 1


@pytest.mark.parametrize(
    "dsn",
    [
        "rediss://{user}@{s.secure_address}/{stream}?ssl[cafile]={s.certificates.ca_file}",
        "redis://{user}@localhost:{s.port}/{stream}?dbindex=3",
        "redis://{s.folder}/redis.sock?stream={stream}&wait_for_replicas=false",
    ],
)
def test_it_connects_as_the_usual_way_does(broker, outcomes, dsn):
    dsn = dsn.format(s=broker.server, user=f"{USER}:{PASSWORD}", stream=broker.stream)
    with connected(dsn, outcomes) as producer:
        producer.send(Note(1))
    assert outcomes == [SENT]
    assert stored(broker) == ([] if "dbindex" in dsn else [1])


def test_sends_that_overlap_still_share_round_trips(broker, proxy, outcomes):
    with connected(proxy.dsn, outcomes) as producer, ThreadPoolExecutor(50) as threads:
        proxy.delay, before = 0.05, proxy.turns
        list(threads.map(producer.send, notes(101)))
    assert sorted(stored(broker)) == list(range(1, 101))
    assert proxy.turns - before < 50


def test_a_stale_socket_or_a_lost_script_costs_no_send(own_broker, outcomes):
    with connected(own_broker.dsn, outcomes) as producer:
        own_broker.call("SCRIPT", "FLUSH")
        producer.send(Note(1))
        own_broker.server.stop()
        own_broker.server.start()
        producer.send(Note(2))
        producer.send(Note(3))
    assert (outcomes, stored(own_broker)) == ([UNSENT, SENT], [1, 2, 3])


def test_a_send_whose_answer_is_lost_is_not_repeated(broker, proxy, outcomes):
    with connected(proxy.dsn, outcomes) as producer, ThreadPoolExecutor() as threads:
        proxy.drops_answers = True
        sending = threads.submit(producer.send, Note(1))
        wait_until(lambda: stored(broker))
        proxy.cut()
        assert isinstance(sending.exception(), TransportError)
        proxy.drops_answers = False
        producer.send(Note(2))
    assert (outcomes[0], stored(broker)) == (None, [1, 2])


def test_a_refusal_is_an_error(broker, outcomes):
    user = uuid.uuid4().hex
    broker.call("ACL", "SETUSER", user, "on", ">secret", "~*", "+@all")
    with connected(broker.dsn.replace("//", f"//{user}:secret@"), outcomes) as producer:
        broker.call("ACL", "SETUSER", user, "-evalsha")
        with pytest.raises(TransportError, match="evalsha"):
            producer.send(Note(1))
    assert (outcomes, stored(broker)) == ([None], [])


def test_a_silent_primary_costs_one_send(own_broker, other, outcomes):
    with Proxy(own_broker.server.port) as proxy:
        dsn = own_broker.dsn.replace(own_broker.server.address, proxy.address)
        with connected(f"{dsn}?read_timeout=1", outcomes) as producer:
            own_broker.server.freeze()
            proxy.target, began = other.port, time.monotonic()
            with pytest.raises(TransportError, match="may still arrive"):
                producer.send(Note(1))
            assert 1 <= time.monotonic() - began < 9  # the producer's own timeout is 10 s
            producer.send(Note(2))
    assert (outcomes, stored(own_broker, other)) == ([None], [2])


def test_a_send_that_was_given_up_on_is_not_overtaken(broker, proxy, outcomes):
    with connected(proxy.dsn, outcomes, timeout=1) as producer:
        proxy.delay = 1.3
        with pytest.raises(TransportError, match="may still arrive"):
            producer.send(Note(1))
        proxy.delay = 0
        producer.send(Note(2))
        producer.send(Note(3))
        wait_until(lambda: len(stored(broker)) == 3)
    assert (outcomes, stored(broker)) == ([None, SENT], [1, 2, 3])


def test_a_demoted_primary_costs_no_send(own_broker, other, outcomes):
    with Proxy(own_broker.server.port) as proxy:
        dsn = own_broker.dsn.replace(own_broker.server.address, proxy.address)
        with connected(dsn, outcomes) as producer:
            own_broker.server.follow(other)
            proxy.target = other.port
            producer.send(Note(1))
    assert (outcomes, stored(own_broker, other)) == ([UNSENT], [1])


def test_it_does_not_lead_to_another_server_than_the_usual_way(broker, proxy, other, outcomes):
    with Producer(proxy.dsn) as producer:
        producer.send(Note(1))
        proxy.target = other.port
        producer.send(Note(2))
    assert (outcomes, stored(broker)) == ([], [1, 2])


def test_a_replica_that_turns_up_is_waited_for(own_broker, other, outcomes):
    with connected(own_broker.dsn, outcomes) as producer, Proxy(own_broker.server.port) as between:
        other.follow(own_broker.server, through=between)
        between.delay = 0.1
        for number in (1, 2):
            producer.send(Note(number))
            assert stored(own_broker, other)[-1:] == [number]
    assert outcomes == [UNCONFIRMED]


def test_under_sentinel_every_send_goes_the_usual_way(broker, tmp_path, outcomes):
    with (
        SentinelServer(tmp_path, broker.server.port) as sentinel,
        Producer(f"redis://{sentinel.address}/{broker.stream}?sentinel={SERVICE}") as producer,
    ):
        for number in (1, 2):
            producer.send(Note(number))
    assert (outcomes, stored(broker)) == ([], [1, 2])


def test_closing_waits_for_it(own_broker, outcomes):
    with Proxy(own_broker.server.port) as proxy, ThreadPoolExecutor() as threads:
        dsn = own_broker.dsn.replace(own_broker.server.address, proxy.address)
        with connected(dsn, outcomes) as producer:
            own_broker.call("SCRIPT", "FLUSH")  # so that it needs the usual way while that closes
            proxy.delay = 0.05
            sending = threads.submit(producer.send, Note(1))
            wait_until(lambda: outcomes)
        assert (outcomes, stored(own_broker)) == ([UNSENT], [1])
        sending.result()
        wait_until(lambda: own_broker.server.info()["connected_clients"] == "1")


def test_a_signal_handler_may_close_in_the_middle_of_it(broker, proxy, outcomes):
    def interrupt():
        wait_until(lambda: outcomes)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    with connected(proxy.dsn, outcomes) as producer, ThreadPoolExecutor() as threads:
        proxy.delay, closed = 0.2, []
        before = signal.signal(signal.SIGUSR2, lambda *_: closed.append(producer.close()))
        try:
            interrupting = threads.submit(interrupt)
            producer.send(Note(1))
            interrupting.result()  # a signal without its handler would end the whole run
        finally:
            signal.signal(signal.SIGUSR2, before)
    assert (closed, outcomes, stored(broker)) == ([None], [SENT], [1])


FORKING = """
import os, sys, threading, warnings
from nexus_trio import Producer
from tests.support.brokers import Note

def send(first):
    for number in range(first, first + 100):
        producer.send(Note(number))

warnings.filterwarnings("ignore", ".*multi-threaded")
producer = Producer(sys.argv[1])
send(1)
(thread := threading.Thread(target=send, args=[101])).start()
if not os.fork():
    send(201)
    sys.exit()
thread.join()
assert os.wait()[1] == 0
"""


def test_a_fork_in_the_middle_of_it_loses_and_repeats_nothing(broker):
    command = [sys.executable, "-W", "error", "-c", FORKING, broker.dsn]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(stored(broker)) == list(range(1, 301))
