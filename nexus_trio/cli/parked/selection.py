"""Which parked messages a `failed` command means, and the walk through them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import attrs

from ..._util.errors import ConfigurationError, NexusError
from ...messenger.failed import FailedMessage, FailedStore
from ...messenger.transport import Transport
from ...worker.endpoint import choose_endpoint
from ...worker.worker import Worker
from ..endpoints import require_no_errors, visit

Page = Sequence[FailedMessage]
#: Given an endpoint's name, its store and a page, it returns how many messages it served.
PageAction = Callable[[str, FailedStore, Page], Awaitable[int]]


@attrs.frozen(kw_only=True)
class Selection:
    """The command line's choice. A message must meet every part that is given."""

    ids: tuple[str, ...]
    everything: bool
    #: The endpoint, if only one is meant.
    name: str | None
    type: str | None
    error: str | None

    @property
    def filtered(self) -> bool:
        return self.type is not None or self.error is not None

    def matches(self, message: FailedMessage) -> bool:
        return self.type in (None, message.type) and (self.error or "") in message.error

    def endpoints(self, worker: Worker) -> list[str]:
        if self.name is not None:
            return [choose_endpoint(worker.endpoints, self.name)]
        names = [name for name, endpoint in worker.endpoints.items() if endpoint.consume]
        if not names:
            problem = "no endpoint is consumed"
        elif self.ids and len(names) > 1:
            problem = "an id is unique only within an endpoint"
        else:
            return names
        known = ", ".join(names or worker.endpoints)
        raise ConfigurationError(f"{problem}, so name one with --endpoint: {known}")


class Walk:
    """One pass through the chosen messages, which holds a page at a time."""

    def __init__(self, worker: Worker, selection: Selection) -> None:
        self._worker = worker
        self._selection = selection
        self._missing = dict.fromkeys(selection.ids)
        self.names = selection.endpoints(worker)
        self.counts: Counter[str] = Counter()
        self.errors: dict[str, NexusError] = {}

    def run(self, action: PageAction) -> None:
        selection, ids = self._selection, set(self._selection.ids)

        async def job(name: str, transport: Transport) -> None:
            async with transport.open_failed(ids or None) as store:
                async for page in store:
                    # A store may read "07" as 7, and what is called missing must not be touched.
                    chosen = [m for m in page if (not ids or m.id in ids) and selection.matches(m)]
                    if chosen:
                        self.counts[name] += await action(name, store, chosen)
                    for message in chosen:
                        self._missing.pop(message.id, None)

        self.errors = visit(self._worker, self.names, job)

    def require_complete(self) -> None:
        require_no_errors(self.errors)
        if self._missing:
            why = ", or left out by the filter" if self._selection.filtered else ""
            raise NexusError(f"not in the failed store{why}: {', '.join(map(repr, self._missing))}")
