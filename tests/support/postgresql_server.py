"""PostgreSQL, its standby, and PgBouncer. `nox -s postgresql` serves the first for the examples."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

from .servers import Certificates, Server, Unavailable

USER = PASSWORD = DATABASE = "postgres"


def program(name):
    """Debian keeps the server's programs off the path. The variable names another such folder."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    folders = [os.environ.get("NEXUS_TEST_POSTGRESQL_BIN"), *debian[::-1], os.environ["PATH"]]
    path = os.pathsep.join(map(str, filter(None, [*folders, "/usr/sbin"])))
    if found := shutil.which(name, path=path):
        return found
    raise Unavailable(f"{name} is missing: apt-get install postgresql pgbouncer")


class _Unprivileged(Server):
    """Neither server runs as root, and another user cannot enter pytest's folders."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home = Path(tempfile.mkdtemp(prefix="nexus-postgresql-"))

    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)
        shutil.rmtree(self.home)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"postgresql://{USER}:{PASSWORD}@{self.address}/{DATABASE}"

    def account(self):
        if os.geteuid():
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def hand_over(self):
        for path in (self.home, *self.home.iterdir()):
            path.chmod(0o700 if path.is_dir() else 0o600)
            if account := self.account():
                os.chown(path, account["user"], account["group"])

    def connect(self, **options):
        import psycopg

        return psycopg.connect(self.url, prepare_threshold=None, **options)

    def sql(self, statement, *values):
        with self.connect(autocommit=True) as db:
            cursor = db.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def is_ready(self):
        import psycopg

        try:
            return bool(self.sql("SELECT 1"))
        except psycopg.OperationalError:
            return False


class PostgresqlServer(_Unprivileged):
    """`settings` change its defaults at each start. Given a `primary`, it is a standby."""

    _new_data = None

    def __init__(self, folder, *, primary=None, tls=False, **settings):
        self._program = program("postgres")
        super().__init__(folder)
        self.settings = settings
        if tls:
            self.certificates = Certificates(self.home)
            pem = self.certificates.server_file
            self.settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
        (self.home / "password").write_text(PASSWORD)
        self.hand_over()
        if primary is None:
            self._create()
        else:
            self._run("pg_basebackup", "-d", primary.url, "-R", "--checkpoint=fast", "--no-sync")

    def _create(self):
        """Copying what `initdb` made for the first server takes a tenth of the time."""
        if PostgresqlServer._new_data is None:
            self._run("initdb", "-U", USER, "--pwfile=password", "--auth=scram-sha-256",
                      "--encoding=UTF8", "--no-locale", "--no-sync")  # fmt: skip
            packed = subprocess.check_output(["tar", "-cf", "-", "data"], cwd=self.home)
            PostgresqlServer._new_data = zlib.compress(packed, 1)
        else:
            packed = zlib.decompress(PostgresqlServer._new_data)
            subprocess.run(["tar", "-xpf", "-"], input=packed, cwd=self.home, check=True)

    def _run(self, name, *arguments):
        command = [program(name), "-D", self.home / "data", *arguments]
        subprocess.run(
            command, cwd=self.home, check=True, stdout=subprocess.DEVNULL, **self.account()
        )

    def command(self):
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": self.home}
        arguments = [f"--{name}={value}" for name, value in (settings | self.settings).items()]
        return [self._program, "-D", self.home / "data", "-p", str(self.port), *arguments]

    def signal(self, number):
        """Each connection's process has a group of its own."""
        import psutil

        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # so that it starts no more
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
            self.process.send_signal(number)

    def stop(self):
        self._end(signal.SIGINT)

    def kill(self):
        """As in a crash. The first process is left to free the shared memory, which would leak."""
        if self.process is not None and self.process.poll() is None:
            self._end(signal.SIGQUIT)

    def _end(self, number):
        self.process.send_signal(number)
        self.thaw()
        self.process.wait()

    def thaw(self):
        with suppress(ProcessLookupError):
            super().thaw()

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]


class QuickPostgresqlServer(PostgresqlServer):
    """It does not wait for the disk, which matters only if the whole machine goes down."""

    def __init__(self, folder, **options):
        super().__init__(folder, fsync="off", **options)


class PgBouncer(_Unprivileged):
    """In transaction mode. Each transaction gets another of its few server connections."""

    def __init__(self, folder, server):
        self._program = program("pgbouncer")
        super().__init__(folder)
        self.server = server

    def command(self):
        (self.home / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (self.home / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.home}/users\npool_mode = transaction\n"
            "default_pool_size = 4\nserver_round_robin = 1\nserver_login_retry = 0.2\n"
        )
        self.hand_over()
        return [self._program, self.home / "pgbouncer.ini"]


def serve(port=5432):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        server = PostgresqlServer(Path(folder))
        server.port = int(port)
        with server, suppress(KeyboardInterrupt):
            print(
                f"PostgreSQL is at {server.url}. Ctrl-C stops it and deletes its data.", flush=True
            )
            while server.process.poll() is None:
                time.sleep(1)


if __name__ == "__main__":
    serve(*sys.argv[1:])
