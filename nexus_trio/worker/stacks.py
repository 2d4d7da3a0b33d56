"""Where tasks and threads are, as text. It only reads, so another thread may call it."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import trio

from ..actors.errors import printable

_PLUMBING = ("trio", "contextlib", "threading", "outcome")


def thread_stack(ident: int | None) -> str:
    frame = sys._current_frames().get(ident or 0)
    return _format(reversed(list(traceback.walk_stack(frame)))) if frame else ""


def task_stack(task: trio.lowlevel.Task) -> str:
    """Where a task waits, and where the tasks in its nurseries do."""
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return _format(task.iter_await_frames()) + "".join(map(task_stack, children[:10]))


def task_tree(task: trio.lowlevel.Task, indent: str = "") -> Iterator[str]:
    """A line for each task, with the place where it waits. Like tasks share a line."""
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    alike: dict[str, list[trio.lowlevel.Task]] = {}
    for child in sorted(children, key=lambda each: each.name):
        own_line = child.child_nurseries or " slot " not in child.name
        alike.setdefault(str(id(child)) if own_line else _place(child), []).append(child)
    for first, *others in alike.values():
        more = f" and {len(others)} more" if others else ""
        yield printable(f"{indent}{first.name}{more}: {_place(first)}")
        yield from task_tree(first, indent + "    ")


def _place(task: trio.lowlevel.Task) -> str:
    frames = _without_plumbing(task.iter_await_frames())
    if not frames:
        return "not started"
    frame, line = frames[-1]
    return f"{frame.f_code.co_qualname} at {frame.f_code.co_filename}:{line}"


def _format(frames: Any) -> str:
    return "".join(traceback.StackSummary.extract(iter(_without_plumbing(frames)[-20:])).format())


def _without_plumbing(frames: Any) -> list[tuple[FrameType, int]]:
    return [
        (frame, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
    ]
