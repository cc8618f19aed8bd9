"""What this process may really use: its cores and its memory, a container's limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def available_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    room: list[int] = [psutil.virtual_memory().available]
    for group in _groups("memory", root, membership):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            # The page cache counts as used, and a download fills it, but the kernel gives it up on demand.
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cache = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in ("active_file", "inactive_file"))
            room.append(limit[0] - used[0] + cache)
    return max(min(room), 0)


def available_cores(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Physical cores: a second thread on a core only slows the arithmetic of the first."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu", root, membership):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def _groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, in version 1 or 2. A limit on any of them binds."""
    for line in _words(membership):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / (controllers and controller) / level for level in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """Without "max" and -1, which both mean that there is no limit."""
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]
