"""One seed's result, in a form that another process can send back."""

import logging
import traceback
from typing import NamedTuple

from nexus_trio.testing import run
from tests.simulation.scenario import scenario


class Failure(NamedTuple):
    summary: str
    report: str


def failure_of(seed):
    logging.getLogger("nexus_trio").setLevel(logging.CRITICAL)
    try:
        run(scenario, seed=seed)
    except Exception as error:
        return Failure(repr(error), "".join(traceback.format_exception(error)))
    return None
