"""What can be made to go wrong."""

import attrs

from .._util.checks import require
from .._util.errors import ConfigurationError


def _rate(_: object, field: "attrs.Attribute[float]", value: float) -> None:
    require(field.name, value)
    if value >= 1:
        raise ConfigurationError(f"{field.name} must be below 1, or the work would never end")


@attrs.frozen(kw_only=True)
class Faults:
    """The chance of each fault, for each message. None of them uses up a message's attempts.

    A crash strikes while a message is being handled, or between that and its ack. An outage lasts
    up to 5 s. A revocation takes back all that the worker holds, with or without warning.
    """

    crashes: float = attrs.field(default=0.03, validator=_rate)
    lost_acks: float = attrs.field(default=0.03, validator=_rate)
    outages: float = attrs.field(default=0.03, validator=_rate)
    revocations: float = attrs.field(default=0.02, validator=_rate)


NO_FAULTS = Faults(crashes=0, lost_acks=0, outages=0, revocations=0)
