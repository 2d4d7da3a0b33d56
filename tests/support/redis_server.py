"""Redis, with its append-only file on unless told otherwise, and its sentinels."""

import os
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .processes import wait_until
from .proxy import Proxy
from .servers import Certificates, Server, Unavailable, free_port

USER, PASSWORD = "worker", "correct-horse"
#: A name or a path, such as that of `valkey-server`.
PROGRAM = os.environ.get("NEXUS_TEST_REDIS_SERVER", "redis-server")
#: What the sentinels call the primary.
SERVICE = "queue"


class _Node(Server):
    """`address` is plain text and `secure_address` is TLS."""

    def __init__(self, folder, certificates):
        if not shutil.which(PROGRAM):
            raise Unavailable(f"{PROGRAM} is missing: apt-get install redis-server")
        super().__init__(folder)
        self.secure_port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.secure_address = f"127.0.0.1:{self.secure_port}"
        self.certificates = certificates or Certificates(folder)

    def _listening(self):
        pem = str(self.certificates.server_file)
        return [
            "--bind", "127.0.0.1", "--port", str(self.port), "--tls-port", str(self.secure_port),
            "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no",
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
                return connection.recv(16).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False


class RedisServer(_Node):
    """Only `USER` has a password. `arguments` are added to the command at each start."""

    def __init__(self, folder, *, persistent=True, arguments=(), certificates=None):
        super().__init__(folder, certificates)
        self._persistent = persistent
        self.arguments = list(arguments)

    def command(self):
        return [
            PROGRAM, *self._listening(), "--save", "", "--unixsocket", "redis.sock",
            "--appendonly", "yes" if self._persistent else "no", "--repl-diskless-sync-delay", "0",
            "--user", USER, "on", f">{PASSWORD}", "~*", "+@all", *self.arguments,
        ]  # fmt: skip

    def info(self, section="default"):
        lines = self.call("INFO", section).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def follow(self, primary, through=None):
        """Become a replica, perhaps through a proxy, and return once `primary` is copied."""
        self.call("REPLICAOF", "127.0.0.1", (through or primary).port)
        self.wait_following(primary)

    def wait_following(self, primary):
        def follows():
            listed = f"port={self.port},state=online" in str(primary.info("replication"))
            return listed and self.info("replication").get("master_link_status") == "up"

        def gets_writes():
            """After a sync, the primary holds writes back until the replica's next ack."""
            primary.call("PUBLISH", "caught-up", "")  # it is replicated, and stores nothing
            return int(self.info("replication")["slave_repl_offset"]) > synced

        wait_until(follows, "the replica to catch up")
        synced = int(primary.info("replication")["master_repl_offset"])
        wait_until(gets_writes, "the replica to get writes")

    def promote(self):
        self.call("REPLICAOF", "NO", "ONE")


class Pair:
    """A primary and its replica, behind one address. Each hop is a proxy, which can be slow."""

    def __init__(self, folder, **options):
        self._folder, self._options = folder, options

    def __enter__(self):
        with ExitStack() as stack:
            self.primary, self.replica = (
                stack.enter_context(RedisServer(new_folder(self._folder), **self._options))
                for _ in range(2)
            )
            #: The clients' way to the primary, and the replica's.
            self.front = stack.enter_context(Proxy(self.primary.port))
            self.between = stack.enter_context(Proxy(self.primary.port))
            self.rejoin()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def fail_over(self):
        """New connections go to the replica. The old primary is not told, and keeps its own."""
        self.replica.promote()
        self.primary, self.replica = self.replica, self.primary
        self.front.target = self.between.target = self.primary.port

    def rejoin(self):
        self.replica.follow(self.primary, through=self.between)


def new_folder(parent):
    return Path(tempfile.mkdtemp(dir=parent))


class SentinelServer(_Node):
    """It watches the server on the port `primary`. `lines` are added to its configuration."""

    def __init__(self, folder, primary, *, quorum=1, down_after=5, lines=(), certificates=None):
        super().__init__(folder, certificates)
        lines = [
            f"sentinel monitor {SERVICE} 127.0.0.1 {primary} {quorum}",
            f"sentinel down-after-milliseconds {SERVICE} {down_after * 1000:.0f}",
            f"sentinel failover-timeout {SERVICE} {down_after * 1000:.0f}",
            *lines,
        ]
        (folder / "sentinel.conf").write_text("\n".join(lines) + "\n")

    def command(self):
        return [PROGRAM, "sentinel.conf", "--sentinel", *self._listening()]

    def primary_port(self):
        return int(_named(self.call("SENTINEL", "MASTER", SERVICE))[b"port"])

    def healthy(self, kind):
        """How many 'REPLICAS', or other 'SENTINELS', it knows to be well."""
        rows = map(_named, self.call("SENTINEL", kind, SERVICE))
        return sum(
            row[b"flags"] in (b"slave", b"sentinel")
            and row.get(b"master-link-status", b"ok") == b"ok"
            for row in rows
        )


def _named(row):
    return dict(zip(row[::2], row[1::2], strict=True))
