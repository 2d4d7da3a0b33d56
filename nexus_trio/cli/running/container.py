"""How much memory there is, for `--memory-limit 80%`."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """The tightest of the machine's memory and the limits of our control group and its parents."""
    limits = [psutil.virtual_memory().total]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, own = root / "sys/fs/cgroup", Path(path.lstrip("/"))
        for group in (own, *own.parents):
            limits += _limits_in(top / "memory" / group if controllers else top / group)
    return min(limits)


def _limits_in(group: Path) -> Iterator[int]:
    """Past `memory.high` a process is throttled, which is no better than the hard limit."""
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        if (text := _read(group / name).strip()).isdecimal():
            yield int(text)
    # In version 1, this is all that a container can see of the limits above its own group.
    for line in _read(group / "memory.stat").splitlines():
        if line.startswith("hierarchical_memory_limit "):
            yield int(line.split()[1])


def _read(file: Path) -> str:
    return file.read_text() if file.exists() else ""
