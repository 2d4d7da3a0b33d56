"""`--health`. It is served from threads, so that it answers while the loop is blocked."""

import socket
import socketserver
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from ..._util.errors import NexusError
from . import prometheus
from .status import ServiceStatus

_CONNECTIONS = 32


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, service: ServiceStatus) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.service = service
        self._open: deque[socket.socket] = deque()
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        """A probe is over at once, so with too many connections, the oldest is closed."""
        self._open = deque(each for each in self._open if each.fileno() != -1)
        if len(self._open) >= _CONNECTIONS:
            with suppress(OSError):
                self._open.popleft().shutdown(socket.SHUT_RDWR)
        self._open.append(request)
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):  # the client has gone
            super().finish_request(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        service, path = self.server.service, self.path.partition("?")[0]
        if path == "/metrics":
            text = prometheus.render(service.metrics())
            self._answer(HTTPStatus.OK, prometheus.CONTENT_TYPE, text.encode(errors="replace"))
        elif path in ("/livez", "/readyz"):
            health = service.health()
            good = health.live if path == "/livez" else health.ready
            body = {"state": health.state, "reason": health.reason, "workers": service.workers()}
            status = HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE
            self._answer(status, "application/json", msgspec.json.encode(body) + b"\n")
        elif path == "/running":
            calls = msgspec.json.encode({"running": service.running()})
            self._answer(HTTPStatus.OK, "application/json", calls + b"\n")
        else:
            known = b"try /livez, /readyz, /metrics or /running\n"
            self._answer(HTTPStatus.NOT_FOUND, "text/plain", known)

    do_HEAD = do_GET

    def _answer(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and say nothing new."""


@contextmanager
def serve_health(host: str, port: int, service: ServiceStatus) -> Iterator[None]:
    try:
        server = _Server(host, port, service)
    except OSError as error:
        raise NexusError(f"cannot serve --health on {host}:{port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
