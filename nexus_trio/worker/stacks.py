"""Where tasks and threads are, as text. It only reads, so another thread may call it."""

import asyncio
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

import trio

from .._bridge.event_loop import await_frames
from .._bridge.hosted import Call
from .._util.errors import printable

_Frames = list[tuple[FrameType, int]]

_PLUMBING = (
    "trio.", "contextlib.", "threading.", "outcome.", "click.", "runpy.", "concurrent.",
    "importlib.", "nexus_trio.cli.", "nexus_trio.__main__.",
)  # fmt: skip
_BEFORE_A_HANDLER = ("nexus_trio.", "contextlib.")


def below_our_frames(whole: TracebackType | None) -> TracebackType | None:
    """A call's traceback from its handler or middleware on, if it has got that far."""
    rest = whole
    while rest is not None and f"{_module(rest.tb_frame)}.".startswith(_BEFORE_A_HANDLER):
        rest = rest.tb_next
    return rest or whole


def thread_stack(ident: int | None) -> str:
    return _format(_thread_frames(ident))


def busy_threads() -> Iterator[str]:
    """The stack of each thread that is in the user's code: a `def` handler, or a blocked loop."""
    names: dict[str, list[str]] = {}
    for thread in threading.enumerate():
        if frames := _from_users_code(_thread_frames(thread.ident)):
            names.setdefault(_format(frames), []).append(thread.name)
    for stack, (first, *others) in names.items():
        yield f"Thread {_and_more(first, len(others))} is at:\n{stack.rstrip()}"


def busy_tasks(task: trio.lowlevel.Task) -> Iterator[str]:
    """The stack of each task, from this one down, that waits in the user's code."""
    if frames := _from_users_code(_task_frames(task)):
        yield f"Task {printable(_name(task))} is at:\n{_format(frames).rstrip()}"
    for child in _children(task):
        yield from busy_tasks(child)


def task_stack(task: trio.lowlevel.Task) -> str:
    """Where a task waits, and where the tasks in its nurseries do."""
    below = [task_stack(child) for child in _children(task)[:10]]
    frames = _task_frames(task)
    if (call := Call.awaited_by(task)) is not None:
        below += map(asyncio_stack, call.tasks()[1:10])
        if threads := call.threads()[:10]:
            below += map(thread_stack, threads)
            frames = _from_users_code(frames)  # none, if only its threads are left
    return _format(frames) + "".join(dict.fromkeys(below))


def asyncio_stack(task: asyncio.Task[Any]) -> str:
    return _format(_asyncio_frames(task))


def task_tree(task: trio.lowlevel.Task, indent: str = "") -> Iterator[str]:
    """A line for each task, with the place where it waits. Like tasks share a line."""
    alike = Counter(
        (_name(child), _place(child), tuple(task_tree(child, indent + "  ")))
        for child in _children(task)
    )
    for (name, place, below), count in sorted(alike.items()):
        label = name if count == 1 else f"{name} x{count}"
        yield printable(f"{indent}{label}: {place}" if place else f"{indent}{label}")
        yield from below


def _children(task: trio.lowlevel.Task) -> list[trio.lowlevel.Task]:
    return [child for nursery in task.child_nurseries for child in nursery.child_tasks]


def _name(task: trio.lowlevel.Task) -> str:
    if " slot " in task.name:
        return "slot"
    if task.name.startswith("/"):  # an actor's path
        return task.name
    return ".".join(task.name.split(".")[-2:])


def _place(task: trio.lowlevel.Task) -> str:
    """The user's own line if there is one: the libraries below it say less."""
    frames = _task_frames(task)
    if not frames:
        return ""
    frame, line = ([each for each in frames if _is_users(each[0])] or frames)[-1]
    code = frame.f_code
    file = code.co_filename if _is_users(frame) else os.path.basename(code.co_filename)
    return f"{code.co_name} at {file}:{line}"


def _and_more(name: str, others: int) -> str:
    return f"{name} and {others} more" if others else name


def _task_frames(task: trio.lowlevel.Task) -> _Frames:
    """If it waits for a call on the asyncio loop, they go on over there."""
    call = Call.awaited_by(task)
    beyond = _asyncio_frames(own) if call and (own := call.task) else []
    return _without_plumbing(task.iter_await_frames()) + beyond


def _asyncio_frames(task: asyncio.Task[Any]) -> _Frames:
    return _without_plumbing((frame, frame.f_lineno) for frame in await_frames(task))


def _thread_frames(ident: int | None) -> _Frames:
    frame = sys._current_frames().get(ident or 0)
    return _without_plumbing(reversed(list(traceback.walk_stack(frame)))) if frame else []


def _format(frames: _Frames) -> str:
    shown = _from_users_code(frames) or frames
    if len(shown) > 20:  # how it began and where it is
        shown = shown[:5] + shown[-15:]
    return "".join(traceback.StackSummary.extract(iter(shown)).format())


def _from_users_code(frames: _Frames) -> _Frames:
    first = next((n for n, (frame, _) in enumerate(frames) if _is_users(frame)), len(frames))
    return frames[first:]


def _is_users(frame: FrameType) -> bool:
    return _module(frame) != "nexus_trio.__main__" and is_users(frame.f_globals)


def is_users(module: dict[str, Any]) -> bool:
    """Whether these are the globals of the program's own code, and not of a library."""
    package = str(module.get("__name__")).partition(".")[0]
    if package == "nexus_trio" or package in sys.stdlib_module_names:
        return False
    # An installed application lies among the libraries, but it is the one with a `Worker`.
    kinds = (type(value).__module__ for value in list(module.values()))
    return "site-packages" not in str(module.get("__file__")) or "nexus_trio.worker.worker" in kinds


def _module(frame: FrameType) -> str:
    name = str(frame.f_globals.get("__name__"))
    # The command's entry point, under any of its names, has nothing to say.
    is_entry = name == "__main__" and frame.f_code.co_name == "<module>"
    return "nexus_trio.__main__" if is_entry else name


def _without_plumbing(frames: Iterable[tuple[FrameType, int]]) -> _Frames:
    return [each for each in frames if not f"{_module(each[0])}.".startswith(_PLUMBING)]
