"""`nexus-trio send`."""

import os
from contextlib import closing
from typing import IO

import attrs
import click
import trio

from ..._util.errors import ConfigurationError, NexusError, printable
from ...lifecycle.thresholds import LifecycleThresholds
from ...messenger.envelope import Outgoing
from ...messenger.errors import MessageError
from ...messenger.sends import encode_key, too_large
from ...messenger.transport import Transport
from ...messenger.type_names import type_name as name_of
from ...transports.opening import parse_dsn
from ...worker.endpoint import endpoint_for, final_endpoint
from ...worker.running import STOP_SECONDS
from ...worker.worker import Worker
from ..app import load_worker_quietly
from ..monitoring.otel import telemetry_from_environment
from ..options import SECONDS_OR_ZERO, TEXT, app_argument
from ..running.deadline import HardDeadline
from ..running.signals import Interrupted, Stopper
from ..terminal.logs import default_logging
from ..terminal.output import count_of, emit
from ..terminal.progress import progress_bar
from .encoding import Encoder
from .jsonlines import check_lines


@click.command()
@app_argument
@click.argument("type_name", metavar="TYPE")
@click.argument("json", required=False)
@click.option("--file", type=click.File("rb"), help="A JSON Lines file; - is standard input.")
@click.option("--to", type=TEXT, metavar="NAME", help="The endpoint, if there are several.")
@click.option("--key", help="Messages with the same key are handled in order.")
@click.option("--delay", type=SECONDS_OR_ZERO, default=0, help="Deliver no sooner than this.")
def send(
    app: str,
    type_name: str,
    json: str | None,
    file: IO[bytes] | None,
    to: str | None,
    key: str | None,
    delay: float,
) -> None:
    """Queue one message, or one for each line of a file.

    Every line is checked first: if one is bad, nothing is sent.
    """
    if (json is None) == (file is None):
        raise click.UsageError("give either a JSON argument or --file")
    worker = load_worker_quietly(app)
    name = _destination(worker, to, type_name)
    encoder = Encoder(worker, final_endpoint(worker.endpoints, name), type_name)
    deadline = HardDeadline(LifecycleThresholds.none(), STOP_SECONDS)
    stopper = Stopper(STOP_SECONDS, deadline)
    sender = _Sender(encoder, encode_key(key), delay, stopper)
    with (
        stopper.catching_signals(),
        deadline.enforced(),
        default_logging(),
        telemetry_from_environment(),
    ):
        trio.run(sender.run, worker, name, os.fsencode(json or "") if file is None else file)
        if sender.sent != sender.total:
            raise NexusError(f"interrupted. {sender.progress()}")
        emit(printable(f"Sent {count_of(sender.sent, f'{type_name} message')}"))


def _destination(worker: Worker, to: str | None, type_name: str) -> str:
    routed = [cls for each in worker.endpoints.values() for cls in each.types]
    named = (cls for cls in (*worker.types, *routed) if name_of(cls) == type_name)
    try:
        name = endpoint_for(worker.endpoints, next(named, object), to)
    except ConfigurationError as error:
        raise ConfigurationError(f"--to: {error}") from None
    if parse_dsn(worker.endpoints[name].dsn).scheme == "memory":
        raise ConfigurationError(
            "a memory:// queue ends with this command, so no worker would get the message; "
            "use a DSN such as sqlite:///queue.db"
        )
    return name


@attrs.define
class _Sender:
    """Sends, and keeps count. A signal lets the chunk under way finish, so the count is exact."""

    encoder: Encoder
    key: bytes | None
    delay: float
    stopper: Stopper
    total: int | None = None
    sent: int = 0
    _last_line: int = 0
    _unconfirmed: int = 0

    async def run(self, worker: Worker, name: str, source: bytes | IO[bytes]) -> None:
        def stop() -> None:
            grace = self.stopper.timeout if self._unconfirmed else 0
            scope.deadline = min(scope.deadline, trio.current_time() + grace)

        with trio.CancelScope() as scope, self.stopper.calling(stop):
            async with worker.connect(name) as transport:
                if isinstance(source, bytes):
                    await self._send_one(transport, source)
                else:
                    await self._send_file(transport, source)

    def progress(self) -> str:
        if self.total is None:
            return "Nothing was sent"
        text = (
            f"{self.sent} of {self.total} messages were sent; "
            f"to send the rest, start at line {self._last_line + 1}"
        )
        if self._unconfirmed:
            text += f". The broker did not confirm the next {self._unconfirmed}, and may have them"
        return text

    async def _send_one(self, transport: Transport, text: bytes) -> None:
        try:
            self._check(transport, text)
        except MessageError as error:
            raise ConfigurationError(str(error)) from None
        self.total = 1
        await self._publish(transport, [text])

    async def _send_file(self, transport: Transport, file: IO[bytes]) -> None:
        try:
            with progress_bar("Checking") as advance, self.stopper.interruptible():
                if self.stopper.reason is not None:
                    return
                limit = transport.max_message_size
                lines = check_lines(file, lambda text: self._check(transport, text), limit, advance)
        except Interrupted:  # caught here, or a transport's nursery would wrap it in a group
            return
        self.total = lines.count
        with closing(lines), progress_bar("Sending", lines.count) as advance:
            for chunk, number in lines.chunks():
                if self.stopper.reason is not None:
                    return
                try:
                    await self._publish(transport, chunk)
                except NexusError as error:
                    raise NexusError(f"{error}. {self.progress()}") from None
                self._last_line = number
                advance(len(chunk))

    def _check(self, transport: Transport, text: bytes) -> None:
        if len(body := self.encoder.check(text)) > transport.max_message_size:
            raise too_large(body, transport.max_message_size)

    async def _publish(self, transport: Transport, texts: list[bytes]) -> None:
        batch = [Outgoing(*self.encoder.encode(text), self.key) for text in texts]
        self._unconfirmed = len(batch)
        await transport.publish(batch, delay=self.delay)
        self.sent, self._unconfirmed = self.sent + len(batch), 0
