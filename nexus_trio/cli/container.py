"""How much memory there is, for `--memory-limit 80%`."""

from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """The tightest of the machine's memory and the limits of our control group and its parents."""
    limits = [psutil.virtual_memory().total]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            file = root / "sys/fs/cgroup" / top / group / name
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits)
