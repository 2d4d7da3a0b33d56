"""What the real servers of the tests have in common. They listen on loopback only."""

import os
import signal
import socket
import ssl
import subprocess
import threading
import time

START_SECONDS = 180


class Unavailable(Exception):
    """The server's program is not installed. The message says how to get it."""


def free_port():
    """A port that stays free while its server starts, and while that is down for a restart."""
    with _TAKING_A_PORT:  # the nodes of a cluster are made in threads
        return next(_PORTS)


def _unused_ports():
    # They are below those that the system gives to outgoing connections and to port 0.
    for first in range(20_000, 32_700, 100):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind(("127.0.0.1", first))
            except OSError:
                continue
            claim.detach()  # it stays bound, which keeps other test processes off this hundred
        for port in range(first, first + 100):
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port


_PORTS = _unused_ports()
_TAKING_A_PORT = threading.Lock()


def accepts(port):
    try:
        socket.create_connection(("127.0.0.1", port), timeout=1).close()
    except OSError:
        return False
    return True


class Certificates:
    """A throwaway authority, and its certificate for 127.0.0.1 with the key in the same file."""

    def __init__(self, folder):
        import trustme
        from cryptography.hazmat.primitives import serialization as s

        authority = trustme.CA()
        leaf = authority.issue_cert("127.0.0.1", "localhost")
        key = s.load_pem_private_key(leaf.private_key_pem.bytes(), None)
        self.ca_file, self.server_file = folder / "ca.pem", folder / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        self.server_file.write_bytes(
            key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
            + leaf.cert_chain_pems[0].bytes()
        )

    def client_context(self):
        return ssl.create_default_context(cafile=self.ca_file)


class Server:
    """A process with its data in `folder`. It keeps its ports and its data across restarts."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None

    def command(self):
        raise NotImplementedError

    def environment(self):
        return {}

    def account(self):
        """The arguments for `Popen` that say whom it runs as."""
        return {}

    def is_ready(self):
        return accepts(self.port)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, env={**os.environ, **self.environment()},
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
                **self.account(),
            )  # fmt: skip
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = (self.folder / "server.log").read_text(errors="replace")
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log[-3000:]}")
            time.sleep(0.05)

    def signal(self, number):
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def freeze(self):
        """It keeps its connections, and answers on none."""
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def stop(self):
        """Shut it down cleanly."""
        self.signal(signal.SIGTERM)
        self.process.wait(START_SECONDS)

    def kill(self):
        self.signal(signal.SIGKILL)
        if self.process is not None:
            self.process.wait()
            # The server may outlast its start script, and a new start would take it for ready.
            deadline = time.monotonic() + 10
            while accepts(self.port) and time.monotonic() < deadline:
                time.sleep(0.01)
