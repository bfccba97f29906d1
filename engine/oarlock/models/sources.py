"""Where weights come from: slices of safetensors files, or a random generator."""

import logging
import math
import mmap
import os
import re
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from oarlock.config.checkpoint import weight_files
from oarlock.config.errors import StartError

logger = logging.getLogger(__name__)

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BAND_BYTES = 4 << 20
NUM_READERS = 8  # one thread cannot copy from the page cache as fast as a GPU's link takes it
PROGRESS_INTERVAL_S = 5
NOISE_LENGTH = 1_048_573  # a prime, so that rows of any width differ


@dataclass(frozen=True)
class Part:
    """A slice of a checkpoint's tensor. Rows past the tensor's end are zeros."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range | None = None
    columns: range | None = None

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        rest = self.shape[1:] if self.columns is None else (len(self.columns),)
        return (self.shape[0] if self.rows is None else len(self.rows), *rest)

    @property
    def bias(self) -> "Part":
        return Part(self.name.removesuffix("weight") + "bias", self.shape[:1], self.rows)


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, out: Tensor, part: Part) -> None:
        """Fills a contiguous tensor of any float dtype, on any device."""

    def unread(self) -> list[str]: ...


class _HeaderEntry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]
    offset: int
    num_bytes: int


class Files:
    """Reads a few megabytes at a time, and opens nothing until it is asked for a tensor.

    The safetensors library maps whole files, whose pages then count towards the process's memory.
    """

    def __init__(self, folder: Path, renames: dict[str, str], readers: ThreadPoolExecutor) -> None:
        self.folder = folder
        self.renames = {r"^model\.": ""} | renames
        self.readers = readers
        self.read: set[str] = set()
        self.reported_at = time.monotonic()

    @cached_property
    def tensors(self) -> dict[str, _Stored]:
        tensors = {}
        for path in weight_files(self.folder):
            for stored in _read_header(path):
                name = stored.name
                for pattern, replacement in self.renames.items():
                    name = re.sub(pattern, replacement, name)
                tensors.update(_split_experts(name, stored))
        return tensors

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def unread(self) -> list[str]:
        return [name for name in self.tensors if name not in self.read]

    def read_into(self, out: Tensor, part: Part) -> None:
        stored = self._find(part)
        rows = range(part.shape[0]) if part.rows is None else part.rows
        rows = range(rows.start, min(rows.stop, part.shape[0]))
        step = max(1, BAND_BYTES * part.shape[0] // stored.num_bytes)
        starts = range(0, len(rows), step)
        dtype = DTYPES[stored.dtype]

        def read_band(start: int) -> Tensor:
            own = rows[start : start + step]
            band = out[start : start + len(own)]
            if out.is_cuda or out.dtype != dtype:  # otherwise it is read in place, and the copy does nothing
                band = torch.empty(band.shape, dtype=dtype, device="cpu", pin_memory=out.is_cuda)
            _read_rows(band, stored, own, part.columns)
            return band

        for start, band in zip(starts, self.readers.map(read_band, starts), strict=True):
            out[start : start + len(band)].copy_(band, non_blocking=True)
        out[len(rows) :].zero_()

        self.read.add(part.name)
        if time.monotonic() - self.reported_at > PROGRESS_INTERVAL_S:
            logger.info("Loading weights: %d of %d tensors", len(self.read), len(self.tensors))
            self.reported_at = time.monotonic()

    def _find(self, part: Part) -> _Stored:
        stored = self.tensors.get(part.name)
        if stored is None:
            raise StartError(f"The checkpoint has no tensor for {part.name}, which config.json calls for.")
        if stored.dtype not in DTYPES:
            raise StartError(f"{stored.name} is stored as {stored.dtype}: quantized weights are not served.")
        if stored.shape != part.shape:
            raise StartError(
                f"{stored.name} has the shape {list(stored.shape)}, but the config says {list(part.shape)}."
            )
        if stored.num_bytes != math.prod(stored.shape) * DTYPES[stored.dtype].itemsize:
            raise StartError(f"{stored.path} is damaged: the size of {stored.name} does not fit its shape.")
        return stored


def _read_header(path: Path) -> list[_Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = msgspec.json.decode(
                file.read(start - 8) if start <= size else b"", type=dict[str, _HeaderEntry | None]
            )
        except msgspec.DecodeError as error:
            raise StartError(f"{path} is not a safetensors file; is it a Git LFS pointer?") from error
    tensors = []
    for name, entry in header.items():
        if entry and name != "__metadata__":
            first, last = entry.data_offsets
            if start + last > size:
                raise StartError(f"{path} is cut short: it ends before {name} does.")
            tensors.append(_Stored(path, name, entry.dtype, entry.shape, start + first, last - first))
    return tensors


def _split_experts(name: str, stored: _Stored) -> dict[str, _Stored]:
    """transformers can save all of a layer's experts as one tensor, in which they lie end to end."""
    stem, _, kind = name.rpartition(".")
    if not stem.endswith(".experts") or len(stored.shape) != 3:
        return {name: stored}
    kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    names = [f"{stem}.{expert}.{kind}.weight" for expert in range(stored.shape[0]) for kind in kinds]
    shape, size = (stored.shape[1] // len(kinds), stored.shape[2]), stored.num_bytes // len(names)
    return {
        name: replace(stored, shape=shape, offset=stored.offset + index * size, num_bytes=size)
        for index, name in enumerate(names)
    }


def _read_rows(band: Tensor, stored: _Stored, rows: range, columns: range | None) -> None:
    row_bytes = stored.num_bytes // stored.shape[0]
    offset = stored.offset + rows.start * row_bytes
    target = band.view(torch.uint8).numpy()
    with stored.path.open("rb", buffering=0) as file:
        if columns is None or len(columns) == stored.shape[1]:
            if os.preadv(file.fileno(), [target.data], offset) != band.nbytes:
                raise OSError(f"{stored.path} changed while it was being read.")
        else:  # a mapping touches only the pages that hold these columns
            skip = offset % mmap.ALLOCATIONGRANULARITY
            length = skip + len(rows) * row_bytes
            with mmap.mmap(file.fileno(), length, offset=offset - skip, access=mmap.ACCESS_READ) as mapped:
                first = skip + columns.start * band.itemsize
                target[:] = np.ndarray(target.shape, np.uint8, mapped, first, (row_bytes, 1))


class Noise:
    """Random weights of a sensible scale: the same on every start, and made at the speed of a copy."""

    def __init__(self, device: torch.device) -> None:
        self.values = torch.randn(NOISE_LENGTH, generator=torch.Generator().manual_seed(0)).to(device)

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # so a tied head stays tied

    def unread(self) -> list[str]:
        return []

    def read_into(self, out: Tensor, part: Part) -> None:
        if len(part.shape) <= 1:
            out.fill_(0 if part.name.endswith("bias") else 1)
            return
        values = self.values.roll(zlib.crc32(repr(part).encode()) % NOISE_LENGTH)[: out.numel()]
        values = (values / math.sqrt(math.prod(part.shape[1:]))).to(out.dtype)
        repeats, rest = divmod(out.numel(), len(values))
        whole, tail = out.view(-1).split([repeats * len(values), rest])
        whole.view(repeats, -1).copy_(values)
        tail.copy_(values[:rest])
