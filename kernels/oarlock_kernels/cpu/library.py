"""Finds or builds the kernels' machine code, and loads it. Numba itself runs only in the building process."""

import fcntl
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from llvmlite import binding

from oarlock_kernels.cpu.target import Target, host_target, target_machine

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "compiled"


class Library:
    def __init__(self, target: Target, code: bytes) -> None:
        self.target = target
        binding.load_library_permanently("libgcc_s.so.1")  # converts float16 where no instruction does
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(target))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = functools.cache(self._address)

    def _address(self, kernel: str) -> int:
        address: int = self._engine.get_function_address(f"oarlock_{kernel}")
        assert address, f"no kernel is named {kernel}"
        return address


def preload() -> Library:
    """Loads this processor's kernels, once. It starts no thread, so the process may fork afterwards."""
    return _load(host_target())


@functools.cache
def _load(target: Target) -> Library:
    return Library(target, _find(target))


def _find(target: Target) -> bytes:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oarlock"
    for folder in (SHIPPED, cache):
        try:
            return build(target, folder).read_bytes()
        except OSError:
            continue  # the code is not there, and this user cannot put it there
    with tempfile.TemporaryDirectory() as scratch:
        return build(target, Path(scratch)).read_bytes()


def build(target: Target, folder: Path) -> Path:
    """The object file for `target` in `folder`, which is compiled unless it is there already."""
    sources = [_PACKAGE / "target.py", *sorted(_PACKAGE.glob("native/*.py"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    path = folder / f"{target.name}-{digest[:16]}.o"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{target.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # processes that start together compile once
        if not path.exists():
            with open(path.with_suffix(".partial"), "wb") as partial:
                partial.write(_compile(target))
                partial.flush()
                os.fsync(partial.fileno())
            os.replace(partial.name, path)
    return path


def _compile(target: Target) -> bytes:
    # Numba only translates to LLVM's language. The whole library is then optimized once, for the target.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "OARLOCK_CPU_TARGET": target.name, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "oarlock_kernels.cpu.native"]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"The {target.name} kernels did not compile:\n{result.stderr.decode()}")
    return result.stdout
