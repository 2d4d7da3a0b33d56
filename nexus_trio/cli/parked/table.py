"""The table of `failed show`, fitted to the terminal and printed a page at a time."""

import sys
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from ..._util.errors import printable
from ...messenger.failed import FailedMessage
from ..terminal.fields import utc_time
from ..terminal.output import cut_to, emit

_HEADINGS = ("ENDPOINT", "ID", "TYPE", "ATTEMPTS", "PARKED AT", "ERROR")
_ENDPOINT, _ID, _TYPE, _ATTEMPTS, _PARKED_AT, _ERROR = range(6)
_LONGEST_TYPE = 60
_SHORTEST_TYPE = 12
_SHORTEST_ERROR = 30


class TableListing:
    """A line for each message, or two where the error has no room beside the rest."""

    def __init__(self, named: bool, width: int | None) -> None:
        self._width = width or sys.maxsize
        self._widths = dict.fromkeys(range(_ENDPOINT if named else _ID, _ERROR), 0)
        self._heading: list[str] = []

    def add(self, name: str, page: Sequence[FailedMessage]) -> None:
        rows = [_cells(name, message) for message in page]
        for column, width in self._widths.items():
            needed = max(cell_len(cells[column]) for cells in (_HEADINGS, *rows))
            self._widths[column] = max(width, needed)
        widths = self._fitted()
        lines = [line for cells in rows for line in self._lines(cells, widths)]
        # A later page may need wider columns, and on a terminal the headings must follow them.
        heading = self._lines(_HEADINGS, widths)
        if not self._heading or (heading != self._heading and self._width != sys.maxsize):
            self._heading, lines = heading, heading + lines
        emit("\n".join(lines))

    def finish(self) -> None:
        """Nothing follows the last row."""

    def _fitted(self) -> dict[int, int]:
        """Give up the time, the attempts and the end of the type, but never what finds a row."""
        widths = {**self._widths, _TYPE: min(self._widths[_TYPE], _LONGEST_TYPE)}
        for column in (_PARKED_AT, _ATTEMPTS):
            if _span(widths) > self._width:
                del widths[column]
        if (excess := _span(widths) - self._width) > 0:
            widths[_TYPE] = max(widths[_TYPE] - excess, _SHORTEST_TYPE)
        return widths

    def _lines(self, cells: Sequence[str], widths: dict[int, int]) -> list[str]:
        start = "  ".join(_padded(cells[column], width) for column, width in widths.items())
        if (room := self._width - _span(widths) - 2) >= _SHORTEST_ERROR:
            return [f"{start}  {cut_to(cells[_ERROR], room)}".rstrip()]
        return [start.rstrip(), cut_to(f"    {cells[_ERROR]}", self._width)]


def _cells(name: str, m: FailedMessage) -> Sequence[str]:
    cells = (name, m.id, m.type or "-", str(m.attempts), utc_time(m.failed_at), m.error)
    return [printable(cell) for cell in cells]


def _span(widths: dict[int, int]) -> int:
    return sum(widths.values()) + 2 * (len(widths) - 1)


def _padded(text: str, width: int) -> str:
    return set_cell_size(cut_to(text, width), width)
