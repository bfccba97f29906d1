"""What this process may use of its machine: a container's limits, not the host's size."""

import os
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def cpu_limit(root: Path = CGROUP_ROOT) -> int:
    """Whole cores. A thread for a fraction of one would only have them all throttled."""
    quotas = [path.read_text().split() for path in _find(root, "", "cpu.max")]
    quotas += [
        [path.read_text().strip(), path.with_name("cpu.cfs_period_us").read_text()]
        for path in _find(root, "cpu", "cpu.cfs_quota_us")
    ]
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min([len(os.sched_getaffinity(0)), *limits]))


def free_memory_bytes(root: Path = CGROUP_ROOT) -> int:
    """The page cache counts as free, since the kernel gives it up before it kills."""
    free = [psutil.virtual_memory().available]
    for path in _find(root, "", "memory.max") + _find(root, "memory", "memory.limit_in_bytes"):
        if (limit := path.read_text().strip()).isdigit():
            stats = dict(map(str.split, path.with_name("memory.stat").read_text().splitlines()))
            held = ("anon", "shmem") if path.name == "memory.max" else ("total_rss", "total_shmem")
            free.append(int(limit) - sum(int(stats.get(name, 0)) for name in held))
    return max(0, min(free))


def _find(root: Path, controller: str, name: str) -> list[Path]:
    """The named file of this process's cgroup and of each above it. Version 2 has no controller name."""
    groups = [Path()]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            groups = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
    return [path for group in groups if (path := root / controller / group / name).exists()]
