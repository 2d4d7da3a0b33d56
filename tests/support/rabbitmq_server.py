"""RabbitMQ as one node, with an Erlang port mapper of its own."""

import os
import subprocess
from pathlib import Path

from .servers import Certificates, Server, Unavailable, accepts, free_port

PROGRAMS = Path("/usr/lib/rabbitmq/bin")


class RabbitServer(Server):
    """`address` is plain text and `secure_address` is TLS. The login is guest:guest."""

    def __init__(self, folder):
        if not (PROGRAMS / "rabbitmq-server").exists():
            raise Unavailable("RabbitMQ is missing: apt-get install rabbitmq-server")
        super().__init__(folder)
        self._secure_port, self._node_port, self._mapper_port = (free_port() for _ in range(3))
        self.address, self.secure_address = (
            f"127.0.0.1:{self.port}",
            f"127.0.0.1:{self._secure_port}",
        )
        self.certificates = Certificates(folder)
        pem = self.certificates.server_file
        (folder / "plugins").write_text("[].\n")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {self.address}\nlisteners.ssl.1 = {self.secure_address}\n"
            f"ssl_options.certfile = {pem}\nssl_options.keyfile = {pem}\n"
            "ssl_options.verify = verify_none\ndistribution.listener.interface = 127.0.0.1\n"
        )

    def __enter__(self):
        # Otherwise Erlang starts one as a daemon, which would outlive the tests.
        command = ["epmd", "-address", "127.0.0.1", "-port", str(self._mapper_port)]
        self._mapper = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            return super().__enter__()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info):
        super().__exit__()
        self._mapper.kill()
        self._mapper.wait()

    def command(self):
        return [PROGRAMS / "rabbitmq-server"]

    def environment(self):
        return {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self._mapper_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            # A dead letter that falls due while the broker starts would wait for three minutes.
            "RABBITMQ_SERVER_START_ARGS": (
                "-rabbit dead_letter_worker_publisher_confirm_timeout 5000"
            ),
            # Spinning schedulers would take the CPU from the workers under test.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }

    def is_ready(self):
        return accepts(self.port) and accepts(self._secure_port)

    def control(self, *arguments):
        """Run rabbitmqctl against this node, and return what it prints."""
        done = subprocess.run(
            [PROGRAMS / "rabbitmqctl", "-q", *arguments],
            env={**os.environ, **self.environment()}, check=True, capture_output=True, text=True,
        )  # fmt: skip
        return done.stdout
