"""Trajectories as a Zarr v3 group: `states`, sharded with a chunk per trajectory, and `labels`.

Chunks are uncompressed (float16 noise hardly shrinks), so each has a known offset. Zarr writes the metadata. The shards
are packed here, to the same bytes as Zarr's, because Zarr is slow on small chunks, never syncs, and reads a lost shard
as its fill value.
"""

from typing import Any

import google_crc32c
import numpy as np

from .rows import Format

_CRC = 4  # bytes after every chunk, and after a shard's index
_LABEL = np.dtype("<i4")


def _with_crc(array: np.ndarray) -> bytes:
    data = array.tobytes()
    return data + google_crc32c.value(data).to_bytes(_CRC, "little")


class ZarrFormat(Format):
    def __init__(self, shape: tuple[int, ...], shard_size: int, attributes: dict[str, Any]) -> None:
        super().__init__("<f2", shape, shard_size)
        self.directories = ["labels", "states"]
        self._attributes = attributes
        self._index_bytes = 16 * shard_size + _CRC  # a uint64 offset and length per chunk, at the shard's start
        self._stride = self.row_bytes + _CRC
        self._other_axes = ".0" * len(shape)

    def metadata(self, count: int) -> dict[str, bytes]:
        import zarr
        from zarr.codecs import Crc32cCodec

        files: dict[str, Any] = {}
        group = zarr.create_group(files, attributes=self._attributes)
        common: dict[str, Any] = {
            "compressors": Crc32cCodec(),
            "chunk_key_encoding": {"name": "default", "separator": "."},  # one listing shows every shard
        }
        shards: Any = {"shape": (self.shard_size, *self.shape), "index_location": "start"}
        group.create_array(
            "states",
            shape=(count, *self.shape),
            dtype=self.dtype,
            chunks=(1, *self.shape),
            shards=shards,
            fill_value=np.nan,
            dimension_names=("trajectory", "state", "channel", "height", "width"),
            **common,
        )
        group.create_array(
            "labels",
            shape=(count,),
            dtype=_LABEL,
            chunks=(self.shard_size,),
            fill_value=-1,
            dimension_names=("trajectory",),
            **common,
        )
        return {name: buffer.to_bytes() for name, buffer in files.items()}

    def encode(self, shard: int, arrays: np.ndarray, labels: np.ndarray) -> dict[str, bytes]:
        index = np.full((self.shard_size, 2), 2**64 - 1, "<u8")  # all ones: no such chunk
        index[: len(arrays), 0] = self._index_bytes + self._stride * np.arange(len(arrays))
        index[: len(arrays), 1] = self._stride
        padded = np.full(self.shard_size, -1, _LABEL)
        padded[: len(labels)] = labels
        (labels_file, _, _), (states_file, _, _) = self.locate(shard, 0)
        return {labels_file: _with_crc(padded), states_file: b"".join([_with_crc(index), *map(_with_crc, arrays)])}

    def locate(self, shard: int, row: int) -> tuple[tuple[str, int, int], ...]:
        return (
            (f"labels/c.{shard}", 0, _LABEL.itemsize * self.shard_size + _CRC),
            (f"states/c.{shard}{self._other_axes}", self._index_bytes + row * self._stride, self._stride),
        )

    def intact(self, shard: int, row: int, piece: bytes) -> bool:
        return google_crc32c.value(piece) == 0x48674BC7  # the CRC of any message followed by its own CRC

    def decode(self, row: int, *pieces: bytes) -> tuple[memoryview, int]:
        labels, states = pieces
        label = labels[row * _LABEL.itemsize : (row + 1) * _LABEL.itemsize]
        return memoryview(states)[:-_CRC], int.from_bytes(label, "little", signed=True)
