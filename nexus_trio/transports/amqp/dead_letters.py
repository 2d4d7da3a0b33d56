"""Passing a message through this transport's own queues, and removing the traces afterwards."""

from pamqp import encode

from .properties import Properties, split_table, split_tables

_DEATHS = b"x-death"
_EARLIER_DEATHS = b"X-Nexus-Earlier-Death"
_PRIORITY = b"X-Nexus-Priority"


def hide_history(properties: Properties) -> None:
    """The broker drops a dead letter that is bound for a queue in which it has died before."""
    properties.rename(_DEATHS, _EARLIER_DEATHS)


def hide_priority(properties: Properties) -> None:
    """A quorum queue expires by priority, so an urgent message would hold up all the others."""
    if priority := properties.fields.pop("priority", None):
        properties.headers[_PRIORITY] = encode.encode_table_value(str(priority[0]))


def restore(properties: Properties, prefix: str) -> list[str]:
    """Undo both, and drop the broker's notes of the queues under `prefix`, which it returns."""
    headers, ours = properties.headers, prefix.encode()
    passed, foreign = [], []
    for death in split_tables(headers.get(_DEATHS, b"")):
        if (queue := split_table(death[5:]).get(b"queue", b"")[5:]).startswith(ours):
            passed.append(queue.decode(errors="backslashreplace"))
        else:
            foreign.append(death)
    if not passed:
        return []
    if foreign:
        headers[_DEATHS] = b"A" + sum(map(len, foreign)).to_bytes(4) + b"".join(foreign)
    else:
        del headers[_DEATHS]
        properties.rename(_EARLIER_DEATHS, _DEATHS)
    for note in b"x-first-death-", b"x-last-death-":
        if headers.get(note + b"queue", b"")[5:].startswith(ours):
            for part in b"queue", b"reason", b"exchange":
                headers.pop(note + part, None)
    priority = headers.pop(_PRIORITY, b"")[5:8]
    if priority.isdigit():
        properties.fields["priority"] = bytes([min(int(priority), 255)])
    return passed
