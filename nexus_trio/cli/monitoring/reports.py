"""What a worker process says about itself, to its parent or to its own health server."""

import enum

import attrs

from ...worker.health import Health, HealthState
from ...worker.metrics import Metric
from ...worker.progress import RunningCall


class Phase(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"  #: Its lifespan is entered, and it waits for the word to fetch.
    CONSUMING = "consuming"
    LEAVING = "leaving"
    FINISHED = "finished"  #: Leaving, and it needs no successor: the queue is empty.


@attrs.frozen
class Report:
    phase: Phase = Phase.STARTING
    health: Health = attrs.Factory(lambda: Health(HealthState.STARTING))
    #: Whether it is leaving because of a limit.
    recycled: bool = False
    processed: int = 0
    memory: int = 0
    metrics: tuple[Metric, ...] = ()
    running: tuple[RunningCall, ...] = ()
    #: If no report follows within this many seconds, the hard deadline has failed to act.
    max_silence: float = 600
    #: Whether its output was closed. A successor would have the same one.
    output_closed: bool = False
    #: What is wrong with APP or the flags. All workers find the same, so the parent says it.
    usage_error: str | None = None
