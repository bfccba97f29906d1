"""A rank's progress, in memory that its supervisor reads even when the rank is stuck or dead."""

import mmap
import os
from array import array
from collections.abc import Iterable
from itertools import chain, islice

_MARKS, _BEATS, _ADVANCES, _STEP, _OPEN, _PID, _PAGE = range(7)
_HEADER_WORDS = 8
_MAX_REQUESTS = 1 << 15  # pages that are never written cost nothing
_PAGE_WORDS = 1 + 2 * _MAX_REQUESTS


class RankRecord:
    """Each word has one writer, and none needs a lock."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        memory = memoryview(mmap.mmap(fd, 0))
        self.marks = memory[:8]  # the kernels count the collectives that the device has entered here
        self._words = memory.cast("q")

    @classmethod
    def create(cls) -> "RankRecord":
        fd = os.memfd_create("oarlock-record")
        os.ftruncate(fd, 8 * (_HEADER_WORDS + 2 * _PAGE_WORDS))
        return cls(fd)

    def set_pid(self, pid: int) -> None:
        self._words[_PID] = pid

    def beat(self) -> None:
        self._words[_BEATS] += 1

    def advance(self) -> None:
        """Progress outside a step, such as a tensor loaded or a graph captured."""
        self._words[_ADVANCES] += 1

    def set_step(self, step: int, open: bool) -> None:
        """`open` means that the rank has work: anything but sleeping on its socket."""
        self._words[_STEP] = step
        self._words[_OPEN] = open

    def set_requests(self, pairs: Iterable[tuple[int, int]]) -> None:
        """The id of each request in the steps in flight, with the tokens that it has generated."""
        words = array("q", chain.from_iterable(islice(pairs, _MAX_REQUESTS)))
        # Two pages, so that a rank killed in the middle of a write leaves a whole list.
        page = 1 - self._words[_PAGE]
        start = _HEADER_WORDS + page * _PAGE_WORDS
        self._words[start] = len(words)
        self._words[start + 1 : start + 1 + len(words)] = words
        self._words[_PAGE] = page

    @property
    def requests(self) -> dict[int, int]:
        start = _HEADER_WORDS + self._words[_PAGE] * _PAGE_WORDS
        words = self._words[start + 1 : start + 1 + self._words[start]].tolist()
        return dict(zip(words[::2], words[1::2], strict=True))

    @property
    def pid(self) -> int:
        return self._words[_PID]

    @property
    def num_marks(self) -> int:
        return self._words[_MARKS]

    @property
    def num_beats(self) -> int:
        return self._words[_BEATS]

    @property
    def num_advances(self) -> int:
        return self._words[_ADVANCES]

    @property
    def step(self) -> int:
        return self._words[_STEP]

    @property
    def open(self) -> bool:
        return bool(self._words[_OPEN])
