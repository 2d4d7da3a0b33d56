"""Running the `nexus-trio` command as a real process, in a folder of its own."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
import textwrap
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

COMMAND = (sys.executable, "-P", "-m", "nexus_trio")  # -P: the command must find APP by itself
PATIENCE = 60


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


def peak_mib(process):
    """The most memory that a running process has had."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Project:
    """A user's folder. Leaving its `with` block ends every process that it started."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "TERM": "xterm"}
        for name in ("PYTHONUNBUFFERED", "COLUMNS", "LINES"):
            self.env.pop(name, None)
        self._stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def subproject(self, name):
        (self.folder / name).mkdir()
        return self._stack.enter_context(Project(self.folder / name))

    def write(self, name, *parts):
        (self.folder / name).write_text("\n".join(map(textwrap.dedent, parts)))

    def read(self, name):
        """A file's text, which is empty until the file exists."""
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def wait_for(self, name, text):
        wait_until(lambda: text in self.read(name), f"{text!r} in {name}")

    def run(self, *args, input="", code=0):
        result = subprocess.run(
            [*COMMAND, *args], cwd=self.folder, env=self.env, input=input,
            capture_output=True, text=True, timeout=PATIENCE,
        )  # fmt: skip
        assert result.returncode == code, result.stderr
        return result

    def stats(self, app="orders:worker"):
        found = json.loads(self.run("stats", app, "--format", "json").stdout)["transports"]
        return {n: found["default"][n] for n in ("ready", "delayed", "in_flight", "failed")}

    def start(self, *args, **streams):
        """Start the command. Unless `streams` say otherwise, it writes to `stdout` and `stderr`."""
        with open(self.folder / "stdout", "wb") as out, open(self.folder / "stderr", "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **streams}
            return self.spawn([*COMMAND, *args], **streams)

    def spawn(self, command, **options):
        process = subprocess.Popen(command, cwd=self.folder, env=self.env, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start_on_terminal(self, *args, columns=120, **streams):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        process = self.start(*args, **{"stdout": theirs, "stderr": theirs, **streams})
        os.close(theirs)
        return Terminal(process, ours)


class Terminal:
    """Collects what a process writes to its pseudo-terminal."""

    def __init__(self, process, descriptor):
        self.process = process
        self._received = b""
        self._reader = threading.Thread(target=self._read, args=(descriptor,), daemon=True)
        self._reader.start()

    @property
    def text(self):
        return self._received.decode(errors="replace")

    def wait(self):
        code = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return code

    def _read(self, descriptor):
        with open(descriptor, "rb", buffering=0) as terminal, suppress(OSError):  # EIO at the end
            while data := terminal.read(65536):
                self._received += data
