"""Many byte strings in one buffer, found by index: the strings, and then where each starts."""

import mmap
import struct
from array import array
from collections.abc import Iterable
from typing import BinaryIO

OFFSET, SPAN = struct.Struct("Q"), struct.Struct("QQ")
READS_BETWEEN_RELEASES = 64


def write_store(file: BinaryIO, items: Iterable[bytes]) -> None:
    offsets = array("Q", [0])
    for item in items:
        offsets.append(offsets[-1] + file.write(item))
    file.write(offsets)


class Store:
    def __init__(self, buffer: bytes | mmap.mmap) -> None:
        self.buffer, self.reads = buffer, 0
        (self.table,) = OFFSET.unpack_from(buffer, -OFFSET.size)  # where the last string ends

    def __getitem__(self, index: int) -> bytes:
        self.reads += 1
        if self.reads % READS_BETWEEN_RELEASES == 0 and hasattr(self.buffer, "madvise"):
            # Pages once read would count as this process's memory. The system still caches them.
            self.buffer.madvise(mmap.MADV_DONTNEED)
        start, end = SPAN.unpack_from(self.buffer, self.table + index * OFFSET.size)
        return self.buffer[start:end]
