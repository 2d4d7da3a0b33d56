"""Redis, with its append-only file on unless told otherwise."""

import shutil
import socket

from .servers import Certificates, Server, Unavailable, free_port

USER, PASSWORD = "worker", "correct-horse"


class RedisServer(Server):
    """`address` is plain text and `secure_address` is TLS. Only `USER` has a password."""

    def __init__(self, folder, *, persistent=True):
        if not shutil.which("redis-server"):
            raise Unavailable("Redis is missing: apt-get install redis-server")
        super().__init__(folder)
        self._secure_port = free_port()
        self._persistent = persistent
        self.address, self.secure_address = (
            f"127.0.0.1:{self.port}",
            f"127.0.0.1:{self._secure_port}",
        )
        self.certificates = Certificates(folder)

    def command(self):
        pem = str(self.certificates.server_file)
        return [
            "redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "",
            "--appendonly", "yes" if self._persistent else "no",
            "--tls-port", str(self._secure_port), "--tls-cert-file", pem, "--tls-key-file", pem,
            "--tls-auth-clients", "no", "--user", USER, "on", f">{PASSWORD}", "~*", "+@all",
            "--unixsocket", "redis.sock",
        ]  # fmt: skip

    def call(self, *command):
        """Run a command as another client would, and return the reply as it comes."""
        import redis

        connection = redis.Connection(host="127.0.0.1", port=self.port, protocol=2)
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()

    def is_ready(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
        except OSError:
            return False
