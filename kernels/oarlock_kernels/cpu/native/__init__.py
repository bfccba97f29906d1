"""The kernels' source, in Numba. Only `python -m oarlock_kernels.cpu.native`, the compiler, imports it."""

import os

from oarlock_kernels.cpu.target import TARGETS

TARGET = next(target for target in TARGETS if target.name == os.environ["OARLOCK_CPU_TARGET"])
LANES = TARGET.lanes
PANEL = TARGET.panel
TILE_ROWS = TARGET.tile_rows
HAS_DOT = TARGET.has_dot
