"""How many threads this process can keep busy. The libraries count the whole machine's cores."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that `taskset` or a cpuset leaves, or fewer under a cgroup's quota."""
    return min([allowed_cores(root), *map(math.ceil, _quotas(root))])


def allowed_cores(root: Path = Path("/")) -> int:
    """Two hardware threads of one core count once, since they share its matrix units."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    return len({_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for this process's cgroup and each above it. A container sees its own group at the top."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroups version 2
            top, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            match " ".join(_read(top / folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():  # no quota is "max", or -1
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
