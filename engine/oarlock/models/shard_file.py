"""A CPU rank's packed weights, in a file in memory that outlives the rank.

The file is a header, the tensors and an index. The header is written last, so a rank that dies while
loading leaves nothing that the next one would trust.
"""

import ctypes
import hashlib
import mmap
import os
import struct
import weakref

import msgspec
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
HEADER = struct.Struct("<QQ32s")  # the index's offset and length, and the digest of the identity and index
TRIM_BYTES = 32 << 20
MAP_FIXED = 0x10
MADV_POPULATE_READ = 22
MADV_COLLAPSE = 25

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Entry(msgspec.Struct, array_like=True):
    offset: int
    dtype: str
    shape: tuple[int, ...]
    notes: tuple[int, ...]


class ShardFile:
    def __init__(self, path: str | None, identity: str) -> None:
        """`identity` is all that decides the contents. Without a path, the file ends with this process."""
        self.identity = identity.encode()
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else os.memfd_create("oarlock-shard")
        weakref.finalize(self, os.close, self.fd)
        self.memory = _map_aligned(self.fd)
        self.entries: dict[str, Entry] = {}
        self.end = mmap.PAGESIZE

        offset, length, digest = HEADER.unpack(os.pread(self.fd, HEADER.size, 0).ljust(HEADER.size, b"\0"))
        index = os.pread(self.fd, length, offset) if offset + length <= os.fstat(self.fd).st_size else b""
        self.complete = digest == self._digest(index)
        if self.complete:
            self.entries = msgspec.msgpack.decode(index, type=dict[str, Entry])
            self._advise(0, offset, MADV_COLLAPSE)
            self._advise(0, offset, MADV_POPULATE_READ)
        else:
            os.ftruncate(self.fd, 0)

    def get(self, key: str) -> tuple[Tensor, tuple[int, ...]]:
        entry = self.entries[key]
        count, dtype = torch.Size(entry.shape).numel(), getattr(torch, entry.dtype)
        tensor = torch.frombuffer(self.memory, dtype=dtype, count=max(count, 1), offset=entry.offset)
        return tensor[:count].view(entry.shape), entry.notes

    def put(self, key: str, tensor: Tensor, notes: tuple[int, ...] = ()) -> None:
        assert not self.complete
        offset = _round_up(self.end, mmap.PAGESIZE if tensor.nbytes >= 1 << 16 else 128)
        self.end = offset + tensor.nbytes
        self._grow(self.end)
        self.entries[key] = Entry(
            offset, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), notes
        )
        self.get(key)[0].copy_(tensor)
        if self.end // TRIM_BYTES != offset // TRIM_BYTES:
            release_freed_memory()

    def seal(self) -> None:
        if not self.complete:
            index, offset = msgspec.msgpack.encode(self.entries), os.fstat(self.fd).st_size
            os.pwrite(self.fd, index, offset)
            os.pwrite(self.fd, HEADER.pack(offset, len(index), self._digest(index)), 0)
            self.complete = True

    def _grow(self, size: int) -> None:
        old_size, size = os.fstat(self.fd).st_size, _round_up(size, HUGE_PAGE)
        if size > old_size:
            os.ftruncate(self.fd, size)
            # Few hosts give shared memory huge pages unasked, but Linux 6.1 and later make them on
            # request wherever one small page is in use. They speed up both loading and every step.
            for offset in range(old_size, size, HUGE_PAGE):
                self.memory[offset] = 0
            self._advise(old_size, size - old_size, MADV_COLLAPSE)

    def _advise(self, offset: int, length: int, advice: int) -> None:
        libc.madvise(ctypes.addressof(self.memory) + offset, length, advice)  # a refusal costs only speed

    def _digest(self, index: bytes) -> bytes:
        return hashlib.sha256(self.identity + index).digest()


def release_freed_memory() -> None:
    """glibc keeps the memory of freed tensors, but often cannot reuse it: that would add half a shard."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _map_aligned(fd: int) -> "ctypes.Array[ctypes.c_uint8]":
    """Maps as much as the file could ever hold, at an address that allows huge pages.

    Python's mmap can neither choose the address nor reach past the end of a file.
    """
    size = _round_up(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, HUGE_PAGE)
    reserved = libc.mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address, access = _round_up(reserved, HUGE_PAGE), mmap.PROT_READ | mmap.PROT_WRITE
    if reserved == -1 or libc.mmap(address, size, access, mmap.MAP_SHARED | MAP_FIXED, fd, 0) == -1:
        raise OSError(ctypes.get_errno(), f"Cannot map the shard: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_uint8 * size).from_address(address)
    # Each tensor keeps `memory` alive. At exit, other threads may still be reading it.
    weakref.finalize(memory, libc.munmap, reserved, size + HUGE_PAGE).atexit = False
    return memory


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
