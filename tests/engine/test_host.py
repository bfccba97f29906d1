import os

import psutil
import pytest

from oarlock.config.host import cpu_limit, free_memory_bytes

MIB = 1 << 20

VERSION_2 = {
    "cpu.max": "150000 100000\n",
    "memory.max": f"{300 * MIB}\n",
    "memory.stat": f"anon {60 * MIB}\nfile {200 * MIB}\nshmem {40 * MIB}\n",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": "50000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{300 * MIB}\n",
    "memory/memory.stat": f"total_rss {60 * MIB}\ntotal_cache {200 * MIB}\ntotal_shmem {40 * MIB}\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_container_is_sized_by_its_limits(tmp_path, files):
    assert cpu_limit(write(tmp_path, files)) == 1
    assert free_memory_bytes(tmp_path) == 200 * MIB


def test_without_limits_the_machine_decides(tmp_path):
    write(tmp_path, {"cpu.max": "max 100000\n", "memory.max": "max\n"})
    assert cpu_limit(tmp_path) == len(os.sched_getaffinity(0))
    assert 0 < free_memory_bytes(tmp_path) <= psutil.virtual_memory().total
