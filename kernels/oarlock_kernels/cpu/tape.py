"""Launches kernels: at once, or onto a tape that one call replays with no Python between the ops."""

import ctypes
import mmap
import struct
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock_kernels.cpu.library import Library
from oarlock_kernels.cpu.target import LINE_WORDS, SCRATCH_BYTES

Op: TypeAlias = "array[int]"  # [length, kernel, items, *arguments]; a tape is ops end to end
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_HUGE_PAGE = 2 << 20
_NUMPY_TYPES = {torch.float32: np.float32, torch.int32: np.int32}


def reserve(size: int, huge: bool = False) -> Tensor:
    """Zeroed bytes that take no memory until they are touched."""
    huge = huge and size >= _HUGE_PAGE
    pages = mmap.mmap(-1, max(size, 1) + huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    if not huge:
        return whole[:size]
    start = -whole.data_ptr() % _HUGE_PAGE
    # Advice, which a kernel without huge pages refuses.
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(whole.data_ptr() + start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
    )
    return whole[start : start + size]


@lru_cache(256)
def _float_word(value: float) -> int:
    return int.from_bytes(struct.pack("f", value), "little")


def _start(value: Any, address: int) -> int:
    """Of the buffer that an argument is a view of."""
    offset: int = 0 if type(value) is array else value.storage_offset()
    return address - 4 * offset  # the shared buffers hold four-byte values


class Pool:
    """The calling thread and `threads - 1` workers, which end with this object. It has one caller."""

    def __init__(self, library: Library, threads: int) -> None:
        self.threads = threads
        self._state = reserve(8 * LINE_WORDS * (2 + threads))
        self._scratch = reserve(SCRATCH_BYTES)
        self._scratch_address = self._scratch.data_ptr()
        self._arguments = (ctypes.c_int64 * 3)(self._state.data_ptr(), threads, 0)
        self._run_tape, work, close = (
            _Entry(library.address(name)) for name in ("run_tape", "work", "close")
        )

        def enter(entry: Any, arguments: Any, thread: int, state: Tensor, scratch: Tensor) -> None:
            entry(arguments, thread, scratch.data_ptr())  # the arguments keep the memory alive

        for thread in range(1, threads):
            arguments = (work, self._arguments, thread, self._state, reserve(SCRATCH_BYTES))
            threading.Thread(target=enter, args=arguments, name=f"kernels-{thread}", daemon=True).start()
        weakref.finalize(self, enter, close, self._arguments, 0, self._state, self._scratch).atexit = False

    def run(self, tape: Op) -> int:
        self._arguments[2], length = tape.buffer_info()
        error: int = self._run_tape(self._arguments, length, self._scratch_address)
        return error


class Launcher:
    def __init__(self, library: Library, threads: int) -> None:
        self._address = library.address
        self._pool = Pool(library, threads)
        self.explain: Callable[[int], Exception] = OSError  # turns a kernel's error into an exception
        self._buffers: dict[int, dict[int, NDArray[np.uint8]]] = defaultdict(dict)  # by size, then address
        self._recording: _Recording | None = None

    def launch(self, kernel: str, items: int, *arguments: Any) -> Op:
        """Runs kernel(item, scratch, *arguments) for each item. Tensors and ops are passed by address."""
        words, recording = [3 + len(arguments), self._address(kernel), items], self._recording
        for value in arguments:
            kind = type(value)
            if kind is int or kind is bool:
                words.append(value)
            elif value is None or kind is float:
                words.append(_float_word(value or 0.0))
            else:
                address = value.buffer_info()[0] if kind is array else value.data_ptr()
                words.append(address)
                if recording and _start(value, address) not in recording.users:
                    recording.held.append(value)
        op = array("q", words)
        if recording is None:
            self.run(op)
        elif items:
            if recording.tape is None:
                recording.tape = array("q")
                recording.parts.append(partial(self.run, recording.tape))
            recording.tape += op
        return op

    def run(self, tape: Op) -> None:
        if error := self._pool.run(tape):
            raise self.explain(error)

    def call(self, function: Callable[[], object]) -> None:
        if self._recording is None:
            function()
        else:
            self._recording.parts.append(function)
            self._recording.tape = None

    def empty(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A recording uses a buffer again once no tensor refers to it, so a step stays in the cache."""
        if self._recording is None or not rows * columns:
            return torch.empty(rows, columns, dtype=dtype)
        capacity = 1 << (4 * rows * columns - 1).bit_length()
        buffers, users = self._buffers[capacity], self._recording.users
        for address in buffers:
            if address not in users or users[address]() is None:
                break
        else:
            buffer = reserve(capacity, huge=True)
            buffers[address := buffer.data_ptr()] = buffer.numpy()
        view = np.ndarray((rows, columns), _NUMPY_TYPES[dtype], buffers[address])
        users[address] = weakref.ref(view)  # it lives as long as any tensor on it
        return torch.from_numpy(view)

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        recording = self._recording = _Recording()
        try:
            recording.result = step()
        finally:
            self._recording = None
        return recording.replay


class _Recording:
    def __init__(self) -> None:
        self.parts: list[Callable[[], object]] = []  # tapes, and foreign work between them
        self.tape: Op | None = None  # the one being written
        self.held: list[object] = []  # what the tapes point to
        self.users: dict[int, Callable[[], object]] = {}  # of the shared buffers, by address
        self.result: Any = None

    def replay(self) -> Any:
        for part in self.parts:
            part()
        return self.result
