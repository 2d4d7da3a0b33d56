"""The command line of `consume`, as one value that a parent can pass to its workers."""

from contextlib import AbstractContextManager
from typing import Literal

import attrs

from ...lifecycle.thresholds import LifecycleThresholds
from ...worker.running import STOP_SECONDS
from ..terminal.logs import default_logging
from .symfony import SymfonyFlags

# What `--sleep 0` waits. No pause at all would spend a whole core on an empty queue.
_SHORTEST_SLEEP = 0.01


@attrs.frozen(kw_only=True)
class Settings:
    app: str
    names: tuple[str, ...]
    limit: int | None
    #: In bytes, for each process.
    memory_limit: int | None
    time_limit: float | None
    failure_limit: int | None
    sleep: float
    until_empty: bool
    shutdown_timeout: float | None
    recycle_exit_code: int
    processes: int | None
    health: tuple[str, int] | None
    log_format: Literal["plain", "json"]
    symfony: SymfonyFlags
    #: For a successor: a broker that is away is then waited for, and is no failure to start.
    waits_for_broker: bool = False

    @property
    def thresholds(self) -> LifecycleThresholds:
        return LifecycleThresholds(
            memory_limit_bytes=self.memory_limit,
            message_limit=self.limit,
            time_limit=self.time_limit,
            failure_limit=self.failure_limit,
        )

    @property
    def poll_interval(self) -> float:
        return self.sleep or _SHORTEST_SLEEP

    @property
    def stop_timeout(self) -> float:
        return STOP_SECONDS if self.shutdown_timeout is None else self.shutdown_timeout

    @property
    def draws_live_line(self) -> bool:
        plain = self.processes is None and self.log_format == "plain"
        return plain and self.symfony.ansi and not self.symfony.quiet

    def logging(self, *, for_now: bool = False) -> AbstractContextManager[None]:
        return default_logging(
            for_now=for_now,
            quiet=self.symfony.quiet,
            as_json=self.log_format == "json",
            with_pid=self.processes is not None,
        )
