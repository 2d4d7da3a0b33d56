import time

import pytest
import trio


class JumpingClock(trio.abc.Clock):
    """Real time that a test can put forward, so that a timeout comes when it is wanted."""

    def __init__(self):
        self._ahead = 0

    def start_clock(self): ...

    def current_time(self):
        return time.perf_counter() + self._ahead

    def deadline_to_sleep_time(self, deadline):
        return deadline - self.current_time()

    def jump(self, seconds):
        self._ahead += seconds


@pytest.fixture
def real_clock():
    return JumpingClock()
