"""Rows as WebDataset shards: plain tar files with the members KEY.NAME.npy, KEY.cls and KEY.crc32c for each row.

Every row takes the same number of bytes, so it is found without an index. Its checksum covers the first two members
with their tar headers, and so its key too.
"""

import io
import tarfile

import google_crc32c
import numpy as np

from .rows import Format

_BLOCK = tarfile.BLOCKSIZE
_SMALL = 2 * _BLOCK  # a member whose content fits one block


def _member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % _BLOCK)


class TarFormat(Format):
    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], shard_size: int) -> None:
        super().__init__(dtype, shape, shard_size)
        self.directories = [name]
        self._name = name
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": self.dtype.str, "fortran_order": False, "shape": shape})
        self._npy_header = header.getvalue()
        self._start = _BLOCK + len(self._npy_header)
        self._stride = -(-(self._start + self.row_bytes) // _BLOCK) * _BLOCK + 2 * _SMALL

    def _key(self, shard: int, row: int) -> str:
        return f"{shard * self.shard_size + row:09d}"

    def _file(self, shard: int) -> str:
        return f"{self._name}/{shard:06d}.tar"

    def encode(self, shard: int, arrays: np.ndarray, labels: np.ndarray) -> dict[str, bytes]:
        parts = []
        for row, (array, label) in enumerate(zip(arrays, labels.tolist(), strict=True)):
            key = self._key(shard, row)
            body = _member(f"{key}.{self._name}.npy", self._npy_header + array.tobytes())
            body += _member(f"{key}.cls", b"%d" % label)
            parts += [body, _member(f"{key}.crc32c", b"%08x" % google_crc32c.value(body))]
        return {self._file(shard): b"".join([*parts, bytes(2 * _BLOCK)])}

    def locate(self, shard: int, row: int) -> tuple[tuple[str, int, int], ...]:
        return ((self._file(shard), row * self._stride, self._stride),)

    def intact(self, shard: int, row: int, piece: bytes) -> bool:
        checksum = b"%08x" % google_crc32c.value(piece[:-_SMALL])
        return piece.startswith(checksum, -_BLOCK) and piece.startswith(self._key(shard, row).encode())

    def decode(self, row: int, *pieces: bytes) -> tuple[memoryview, int]:
        (piece,) = pieces
        label = -_SMALL - _BLOCK
        array = memoryview(piece)[self._start : self._start + self.row_bytes]
        return array, int(piece[label : label + 10].rstrip(b"\0"))
