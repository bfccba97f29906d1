"""`python -m oarlock_kernels.precompile [TARGET...]` compiles the CPU kernels into the installed package.

With no argument it covers every kind of processor of this architecture, so that an image starts without
compiling wherever it runs.
"""

import argparse
import os
import platform
from concurrent.futures import ThreadPoolExecutor

from oarlock_kernels.cpu.library import SHIPPED, build
from oarlock_kernels.cpu.target import TARGETS


def main() -> None:
    targets = {target.name: target for target in TARGETS if target.machine == platform.machine()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(targets))
    names = parser.parse_args().targets or list(targets)
    if unknown := set(names) - set(targets):
        parser.error(f"no target is named {min(unknown)}; choose from {', '.join(targets)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for path in pool.map(lambda name: build(targets[name], SHIPPED), names):
            print(path)


if __name__ == "__main__":
    main()
