"""A few hundred seeds. `nox -s simulate` runs 10,000."""

import logging

import pytest

from nexus_trio.testing import simulate
from tests.simulation.scenario import scenario


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_promise_holds_whatever_the_seed(first, caplog):
    caplog.set_level(logging.CRITICAL, "nexus_trio")
    simulate(scenario, seeds=range(first, first + 50))
