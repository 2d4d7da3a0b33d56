"""A network between a client and a server on loopback, which can be slow, cut or rerouted."""

import math
import queue
import socket
import threading
import time
from contextlib import suppress

PIECE = 64 * 1024


class Proxy:
    """Its attributes can be changed at any time. A new `target` is for new connections."""

    def __init__(self, target, *, delay=0.0, bandwidth=math.inf):
        self.target = target
        #: Seconds, each way.
        self.delay = delay
        #: Bytes a second, each way, shared by all connections.
        self.bandwidth = bandwidth
        #: While this is set, nothing that the server says reaches a client.
        self.drops_answers = False
        #: Round trips: how often a client began to speak, at first or after the server had.
        self.turns = 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sockets = set()
        self._busy_until = {"up": 0.0, "down": 0.0}

    def __enter__(self):
        self._acceptor = _start(self._accept)
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self._closed.set()  # or a long delay would keep its threads

    def cut(self):
        """Drop every connection."""
        with self._lock:
            for each in self._sockets:
                _hang_up(each)

    def _accept(self):
        with suppress(OSError):  # the listener was shut down
            while True:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, socket.socket() as server, suppress(OSError):
            with self._lock:
                self._sockets |= {client, server}
            try:
                server.connect(("127.0.0.1", self.target))
                spoke_last = ["down"]
                answers = _start(self._carry, server, client, "down", spoke_last)
                self._carry(client, server, "up", spoke_last)
                answers.join()
            finally:
                with self._lock:
                    self._sockets -= {client, server}

    def _carry(self, source, sink, way, spoke_last):
        # Reading and writing go on side by side, so that a delay does not limit the bandwidth.
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_the_way = queue.Queue(64)
        writer = _start(self._deliver, on_the_way, source, sink, way)
        with suppress(OSError):
            while data := source.recv(PIECE):
                with self._lock:
                    self.turns += (spoke_last[0], way) == ("down", "up")
                    spoke_last[0] = way
                if not (way == "down" and self.drops_answers):
                    on_the_way.put((time.monotonic() + self.delay, data))
        on_the_way.put(None)
        writer.join()
        _hang_up(sink)

    def _deliver(self, on_the_way, source, sink, way):
        broken = False
        for due, data in iter(on_the_way.get, None):
            if broken:
                continue
            with self._lock:
                start = max(self._busy_until[way], time.monotonic())
                self._busy_until[way] = through = start + len(data) / self.bandwidth
            if (wait := max(due, through) - time.monotonic()) > 0:
                self._closed.wait(wait)
            try:
                sink.sendall(data)
            except OSError:
                broken = True
                _hang_up(source)


def _start(job, *args):
    thread = threading.Thread(target=job, args=args, daemon=True)
    thread.start()
    return thread


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
