"""A handler may fork, as `multiprocessing.Pool` does. Its child is no worker."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def plain_forks(*numbers: signal.Signals) -> Iterator[None]:
    """A child gets the handlers that these signals have now, in place of ours.

    With ours, a pool's SIGTERM would not end it. The signals are blocked across the fork, or one
    could reach the child before its handlers are put back.
    """
    plain = {number: signal.getsignal(number) for number in numbers}
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, plain)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def become_plain() -> None:
        for number, handler in plain.items():
            if _is_ours(signal.getsignal(number)):
                signal.signal(number, handler)
        if plain:
            signal.set_wakeup_fd(-1)  # it leads to the worker's loop
        plain.clear()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=become_plain)
    try:
        yield
    finally:
        plain.clear()  # a hook cannot be taken away


def _is_ours(handler: object) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("nexus_trio.")
