"""Whether a worker is getting on with its job."""

import enum
from collections.abc import Mapping

import attrs


class HealthState(enum.StrEnum):
    STARTING = "starting"
    IDLE = "idle"  #: The brokers answer, and have nothing for it.
    WORKING = "working"
    BLOCKED = "blocked"  #: A handler is free, but a cap or the broker keeps messages from it.
    PAUSED = "paused"  #: An operator has paused an endpoint, or some of its types.
    BROKER_AWAY = "broker_away"  #: It is waiting for a broker, and will resume by itself.
    STALLED = "stalled"  #: It holds work that is going nowhere.
    STOPPING = "stopping"


@attrs.frozen
class Health:
    """`reason` says why, unless it is idle or working. `troubles` are by endpoint."""

    state: HealthState
    reason: str = ""
    troubles: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def live(self) -> bool:
        """False if only a restart will help. A restart does not bring a broker back."""
        return self.state is not HealthState.STALLED

    @property
    def ready(self) -> bool:
        """Whether it is consuming, or would be if there were messages."""
        held = (HealthState.BLOCKED, HealthState.PAUSED)
        return self.state in (HealthState.IDLE, HealthState.WORKING, *held)
