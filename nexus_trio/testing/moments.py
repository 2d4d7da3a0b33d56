"""The records that a timeline is made of."""

import attrs


@attrs.frozen
class Moment:
    """Something that happened to `actor`, or with an empty `actor` to the system as a whole.

    `kind` is started, took, handled, failed, unfinished, crashed, restarted, cancelled, stopped,
    retried, parked, shutdown, deadline or fault. `depth` is that of the actor's mailbox.
    """

    time: float
    actor: str
    kind: str
    text: str = ""
    depth: int | None = None

    def __str__(self) -> str:
        mailbox = f"  [mailbox {self.depth}]" if self.depth else ""
        return f"{self.kind} {self.text}".rstrip() + mailbox


@attrs.frozen
class Work:
    """One message or batch in hand. `row` tells the loops of one actor apart, from 0."""

    actor: str
    row: int
    start: float
    end: float
    outcome: str
    label: str
