"""RabbitMQ as one node, with an Erlang port mapper of its own. As a program, it installs it.

`RABBITMQ_PREFIX` names another conda environment with `rabbitmq-server`, to try that version.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .servers import Certificates, Server, Unavailable, accepts, free_port

VERSION = "4.2.5"
CACHED = Path(__file__).parents[2] / ".cache" / f"rabbitmq-{VERSION}"
PREFIX = Path(os.environ.get("RABBITMQ_PREFIX") or CACHED)
PROGRAMS = PREFIX / "lib" / "rabbitmq" / "sbin"


def fetch():
    if (PROGRAMS / "rabbitmq-server").exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("Fetching RabbitMQ needs micromamba.")
    command = ["micromamba", "create", "-y", "-q", "-p", CACHED.resolve(), "-c", "conda-forge"]
    subprocess.run([*command, f"rabbitmq-server={VERSION}"], check=True)


def _binary(text):
    return f"<<{','.join(map(str, text.encode()))}>>"


class RabbitServer(Server):
    """`address` is plain text and `secure_address` is TLS. The login is guest:guest.

    A node that is to `join` another shares that one's port mapper, and forms a cluster with it.
    """

    def __init__(self, folder, join=None, config=""):
        if not (PROGRAMS / "rabbitmq-server").exists():
            raise Unavailable("RabbitMQ is missing: python -m tests.support.rabbitmq_server")
        super().__init__(folder)
        self._secure_port, self._node_port = free_port(), free_port()
        self._mapper_port = join._mapper_port if join else free_port()
        self._join, self._mapper = join, None
        self._vhosts = set()
        self.node = f"test{self.port}@localhost"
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
            f"{config}\n"
        )

    def __enter__(self):
        if not self._join:  # otherwise Erlang starts one as a daemon, which would outlive the tests
            command = [PREFIX / "bin" / "epmd", "-address", "127.0.0.1", "-port"]
            self._mapper = subprocess.Popen(
                [*command, str(self._mapper_port)], stderr=subprocess.DEVNULL
            )
        try:
            super().__enter__()
            if self._join:
                for step in ["stop_app"], ["join_cluster", self._join.node], ["start_app"]:
                    self.control(*step)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        super().__exit__()
        if self._mapper:
            self._mapper.kill()
            self._mapper.wait()

    def command(self):
        return [PROGRAMS / "rabbitmq-server"]

    def environment(self):
        return {
            "PATH": f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str((self._join or self).folder),  # where a cluster's shared cookie is
            "ERL_EPMD_PORT": str(self._mapper_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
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

    def evaluate(self, expression):
        """Erlang, on the node. It takes a hundredth of the CPU time that rabbitmqctl does."""
        done = subprocess.run(
            [PREFIX / "lib" / "erlang" / "bin" / "erl_call", "-R", "-sname", self.node, "-e"],
            input=f"{expression}.\n", env={**os.environ, **self.environment()}, check=True,
            capture_output=True, text=True,
        )  # fmt: skip
        assert done.stdout.startswith("{ok,"), done.stdout
        return done.stdout

    def call(self, function, *texts):
        """One of the broker's functions that take texts and then who is acting."""
        arguments = ", ".join(map(_binary, [*texts, "tests"]))
        self.evaluate(f"ok = {function}({arguments})")

    @property
    def version(self):
        return tuple(map(int, re.findall(r"\d+", self.evaluate("rabbit_misc:version()"))[:3]))

    def queue_names(self):
        names = "[binary_to_list(N) || {_, _, _, N} <- rabbit_amqqueue:list_names()]"
        return re.findall(r'"(.*?)"', self.evaluate(names))

    def add_quorum_vhost(self, name):
        if name not in self._vhosts:
            self.control("add_vhost", name, "--default-queue-type", "quorum")
            self.control("set_permissions", "-p", name, "guest", ".*", ".*", ".*")
            self._vhosts.add(name)


if __name__ == "__main__":
    fetch()
