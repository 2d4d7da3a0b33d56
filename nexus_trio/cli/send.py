"""`nexus-trio send`."""

import os
from contextlib import closing
from typing import IO

import attrs
import click

from ..actors.errors import ConfigurationError, NexusError, describe, printable
from ..messenger.envelope import Outgoing
from ..messenger.errors import MessageError
from ..messenger.serializer import JsonSerializer
from ..messenger.transport import Transport, encode_key, too_large
from ..transports.opening import parse_dsn
from ..worker.worker import Worker
from .app import load_worker_quietly, run_connected
from .jsonlines import check_lines
from .options import SECONDS_OR_ZERO, app_argument
from .output import count_of, emit
from .progress import progress_bar


@click.command()
@app_argument
@click.argument("type_name", metavar="TYPE")
@click.argument("json", required=False)
@click.option("--file", type=click.File("rb"), help="A JSON Lines file; - is standard input.")
@click.option("--key", help="Messages with the same key are handled in order.")
@click.option("--delay", type=SECONDS_OR_ZERO, default=0, help="Deliver no sooner than this.")
def send(
    app: str,
    type_name: str,
    json: str | None,
    file: IO[bytes] | None,
    key: str | None,
    delay: float,
) -> None:
    """Queue one message, or one for each line of a file.

    Every line is checked first: if one is bad, nothing is sent.
    """
    if (json is None) == (file is None):
        raise click.UsageError("give either a JSON argument or --file")
    worker = load_worker_quietly(app)
    if type_name not in (types := JsonSerializer(*worker.types).types):
        known = ", ".join(types) or "none"
        raise ConfigurationError(f"unknown type '{type_name}'; the known types are: {known}")

    async def job(transport: Transport) -> int:
        sender = _Sender(worker, transport, {"type": type_name}, encode_key(key), delay)
        if file is not None:
            return await sender.send_file(file)
        return await sender.send_one(os.fsencode(json or ""))

    emit(printable(f"Sent {count_of(run_connected(worker, job), f'{type_name} message')}"))


@attrs.frozen
class _Sender:
    """Sends the user's own bytes, so that fields which this worker does not know survive."""

    worker: Worker
    transport: Transport
    headers: dict[str, str]
    key: bytes | None
    delay: float

    async def send_one(self, body: bytes) -> int:
        try:
            if len(body) > self.transport.max_message_size:
                raise too_large(body, self.transport.max_message_size)
            self._check(body)
        except MessageError as error:
            raise ConfigurationError(str(error)) from None
        self._require_lasting_queue()
        await self._publish([body])
        return 1

    async def send_file(self, file: IO[bytes]) -> int:
        with progress_bar("Checking") as advance:
            lines = check_lines(file, self._check, self.transport.max_message_size, advance)
        sent = last_line = 0
        with closing(lines), progress_bar("Sending", lines.count) as advance:
            self._require_lasting_queue()
            try:
                for chunk, number in lines.chunks():
                    await self._publish(chunk)
                    sent, last_line = sent + len(chunk), number
                    advance(len(chunk))
            except (NexusError, KeyboardInterrupt) as error:
                cause = str(error) if isinstance(error, NexusError) else "interrupted"
                raise NexusError(
                    f"{cause}. {sent} of {lines.count} messages were sent; "
                    f"to send the rest, start at line {last_line + 1}"
                ) from None
        return sent

    def _check(self, body: bytes) -> None:
        try:
            body.decode()  # the decoder does not look inside the fields that it skips
        except UnicodeDecodeError as error:
            raise MessageError(f"the text is not UTF-8 at byte {error.start + 1}") from None
        try:
            self.transport.serializer.decode(body, self.headers)
        except MessageError:
            raise
        except Exception as error:  # the class's own validators may raise anything
            raise MessageError(f"not a valid {self.headers['type']}: {describe(error)}") from None

    def _require_lasting_queue(self) -> None:
        if parse_dsn(self.worker.endpoints["default"].dsn).scheme == "memory":
            raise ConfigurationError(
                "a memory:// queue ends with this command, so no worker would get the message; "
                "use a DSN such as sqlite:///queue.db"
            )

    async def _publish(self, bodies: list[bytes]) -> None:
        batch = [Outgoing(body, self.headers, self.key) for body in bodies]
        await self.transport.publish(batch, delay=self.delay)
