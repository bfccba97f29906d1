import platform

from oarlock_kernels.cpu.library import build
from oarlock_kernels.cpu.target import TARGETS

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def test_the_other_architecture_compiles(tmp_path):
    target = next(target for target in TARGETS if target.machine != platform.machine())
    header = build(target, tmp_path).read_bytes()[:20]
    assert header[:4] == b"\x7fELF" and header[18] == ELF_MACHINES[target.machine]
