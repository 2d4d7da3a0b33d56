"""The test kit: a real worker in virtual time, with seeded faults and a timeline."""

from .app import ParkedMessage, WorkerUnderTest, open_worker
from .faults import Faults
from .moments import Moment, Work
from .recorder import record_timeline
from .simulation import run, simulate
from .timeline import Timeline

__all__ = [
    "Faults",
    "Moment",
    "ParkedMessage",
    "Timeline",
    "Work",
    "WorkerUnderTest",
    "open_worker",
    "record_timeline",
    "run",
    "simulate",
]
