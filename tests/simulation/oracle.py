"""What must hold in every history, judged from what the handlers and the broker see."""

from collections import Counter, defaultdict
from contextlib import contextmanager

import trio


class Oracle:
    """It notes a broken promise and goes on: raised in a handler, that would only be retried."""

    def __init__(self):
        self.broken = []
        #: How often a handler got to the end of each message, and how often it raised on it alone.
        self.finished = Counter()
        self.raised = Counter()
        #: Returns the messages in the failed stores.
        self.parked = set
        self._earlier = {}
        self._lines = defaultdict(list)
        self._busy_keys = Counter()
        self._calls = Counter()
        self._last_call = {}

    def expect(self, holds, promise):
        if not holds:
            self.broken.append(f"at {trio.current_time():.3f} s: {promise}")

    def verdict(self):
        assert not self.broken, self.broken[0]

    def keep_in_order(self, message):
        line = self._lines[message.key]
        self._earlier[message] = list(line)
        line.append(message)

    def new_life(self):
        self._last_call.clear()

    @contextmanager
    def call(self, name, batch, *, concurrency=1, batch_size=None, rate_limit=None):
        """Around each call of a handler."""
        keys = {message.key for message in batch} - {None}
        self._check_order(batch, keys)
        self.expect(self._calls[name] < concurrency, f"{name} is over its concurrency")
        self.expect(0 < len(batch) <= (batch_size or 1), f"{name} got a batch of {len(batch)}")
        if rate_limit and name in self._last_call:
            gap = trio.current_time() - self._last_call[name]
            self.expect(gap > 1 / rate_limit - 1e-6, f"{name} is over its rate limit")
        self._last_call[name] = trio.current_time()
        self._calls[name] += 1
        self._busy_keys.update(keys)
        try:
            yield
        except OSError:
            self.raised.update(batch if len(batch) == 1 else [])
            raise
        else:
            self.finished.update(batch)
        finally:
            self._calls[name] -= 1
            self._busy_keys.subtract(keys)

    def _check_order(self, batch, keys):
        for key in sorted(keys):
            self.expect(not self._busy_keys[key], f"two calls at once for the key {key}")
        for place, message in enumerate(batch):
            for earlier in self._earlier.get(message, ()):
                over = self.finished[earlier] or earlier in batch[:place]
                self.expect(over or earlier in self.parked(), f"{message} overtook {earlier}")
