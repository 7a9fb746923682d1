"""Writing a gzip stream in which only what shrinks is compressed. Weights rarely do, and go in stored blocks."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from isal import isal_zlib

_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"  # deflate, with no name, time or system
_LAST_BLOCK = b"\x03\x00"
_STORED_BLOCK_BYTES = 0xFFFF
_TRIAL_BYTES, _TRIALS = 8 << 10, 4
_WORTHWHILE = 0.9  # float weights come to about 0.93


class GzipWriter:
    """Writes one stream any number of times, with the same bytes each time.

    ISA-L now and then compresses the same input differently, so its blocks are made once and kept in `spool`.
    """

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._extents: list[tuple[int, int]] = []
        """Of each chunk's blocks in the spool. Empty for a chunk that is stored."""

    def chunks(self, content: Iterable[bytes]) -> Iterator[bytes]:
        """One gzip member, which any reader opens. Each chunk, best about a MiB, is compressed or stored by itself."""
        yield _HEADER
        crc = size = 0
        for number, chunk in enumerate(content):
            crc, size = isal_zlib.crc32(chunk, crc), size + len(chunk)
            if number == len(self._extents):
                end = self._spool.seek(0, os.SEEK_END)
                self._extents.append((end, self._spool.write(_deflated(chunk)) if _shrinks(chunk) else 0))
            start, length = self._extents[number]
            self._spool.seek(start)
            yield self._spool.read(length) if length else b"".join(_stored(chunk))
        yield _LAST_BLOCK + struct.pack("<II", crc, size & 0xFFFFFFFF)


def _stored(chunk: bytes) -> Iterator[bytes | memoryview]:
    for start in range(0, len(chunk), _STORED_BLOCK_BYTES):
        block = memoryview(chunk)[start : start + _STORED_BLOCK_BYTES]
        yield struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF)
        yield block


def _shrinks(chunk: bytes) -> bool:
    stride = max(len(chunk) // _TRIALS, _TRIAL_BYTES)
    trial = b"".join(chunk[start : start + _TRIAL_BYTES] for start in range(0, len(chunk), stride))
    return len(_deflated(trial)) < _WORTHWHILE * len(trial)


def _deflated(chunk: bytes) -> bytes:
    """Blocks that refer to nothing before them and end on a byte, so that any others can follow."""
    compressor = isal_zlib.compressobj(1, isal_zlib.DEFLATED, -isal_zlib.MAX_WBITS)
    return bytes(compressor.compress(chunk) + compressor.flush(isal_zlib.Z_SYNC_FLUSH))
