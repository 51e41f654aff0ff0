"""The `.npz` files of ADM's evaluator: images in `arr_0`, statistics in `mu` and `sigma`.

Images are also read under another key, with their channels first, or from a bare `.npy`. They are streamed.
"""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from ..errors import PipelineError

VERSION = 1
IMAGES = "arr_0"
READ_BYTES = 32 * 2**20
MAX_SIDE = 4096
MAX_WIDTH = 8192


@dataclass(frozen=True)
class Statistics:
    mean: Tensor
    cov: Tensor
    extractor: str | None = None  # its fingerprint. ADM's files name none: theirs is Inception
    side: int | None = None  # of the images, where the file says


class _Array(NamedTuple):
    """An array in a file, of which only the header has been read."""

    file: IO[bytes]  # at its first value
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}{' in Fortran order' * self.fortran_order}"

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 4 and self.shape[3] not in (1, 3)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(C, H, W)."""
        a, b, c = (*self.shape, 1)[1:4]
        return (a, b, c) if self.channels_first else (c, a, b)


def is_array_file(source: str) -> bool:
    return source.lower().endswith((".npz", ".npy"))


def has_images(path: Path) -> bool:
    with _arrays(path) as arrays:
        return IMAGES in arrays or any(array.dtype == np.uint8 for array in _stacks(arrays).values())


def image_layout(path: Path) -> tuple[int, tuple[int, int, int]]:
    """The count and the (C, H, W) of the file's images."""
    with _arrays(path) as arrays:
        array = _images(path, arrays)
    return array.shape[0], array.image_shape


def read_images(path: Path) -> Iterator[Tensor]:
    """The file's images, in uint8 batches of (n, C, H, W)."""
    with _arrays(path) as arrays:
        array = _images(path, arrays)
        count, (channels, height, width) = array.shape[0], array.image_shape
        size = max(1, READ_BYTES // (channels * height * width))
        for start in range(0, count, size):
            rows = min(size, count - start)
            pixels = np.frombuffer(bytearray(array.file.read(rows * channels * height * width)), np.uint8)
            if array.channels_first:
                yield torch.from_numpy(pixels.reshape(rows, channels, height, width))
            else:
                yield torch.from_numpy(pixels.reshape(rows, height, width, channels)).permute(0, 3, 1, 2).contiguous()


def write_images(path: Path, batches: Iterable[Tensor], count: int, shape: tuple[int, int, int]) -> None:
    """Grey images are written as RGB, which is all that ADM's evaluator reads."""
    channels = 3 if shape[0] == 1 else shape[0]
    with zipfile.ZipFile(path, "w") as archive, archive.open(f"{IMAGES}.npy", "w", force_zip64=True) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape[1:], channels)}
        npy.write_array_header_1_0(file, header)
        for batch in batches:
            file.write(batch.expand(-1, channels, -1, -1).permute(0, 2, 3, 1).numpy().tobytes())


def read_statistics(path: Path) -> Statistics | None:
    with _arrays(path) as found:
        if not {"mu", "sigma"} <= found.keys():
            return None
        wanted = {name: found[name] for name in found.keys() & {"mu", "sigma", "version", "extractor", "side"}}
        if any(math.prod(array.shape) * array.dtype.itemsize > 8 * MAX_WIDTH**2 for array in wanted.values()):
            raise PipelineError(f"{path} holds statistics of over {MAX_WIDTH:,} features, the limit.")
        for array in wanted.values():
            array.file.seek(0)
        arrays = {name: npy.read_array(array.file, allow_pickle=False) for name, array in wanted.items()}
        if int(arrays.get("version", VERSION)) > VERSION:
            raise PipelineError(f"{path} was written by a newer XYZFlow. Upgrade XYZFlow.")
        mean, cov = (torch.from_numpy(arrays[name].astype(np.float64)) for name in ("mu", "sigma"))
        side = int(arrays["side"]) if "side" in arrays else None
    if mean.ndim != 1 or cov.shape != (len(mean), len(mean)) or not (mean.isfinite().all() and cov.isfinite().all()):
        raise PipelineError(f"In {path}, mu must be (D,) and sigma (D, D), both finite. Is it a reference file?")
    return Statistics(mean, cov, str(arrays["extractor"]) if "extractor" in arrays else None, side)


def write_statistics(path: Path, mean: Tensor, cov: Tensor, extractor: str, side: int) -> None:
    np.savez(path, mu=mean.numpy(), sigma=cov.numpy(), extractor=extractor, side=side, version=VERSION)


@contextmanager
def _arrays(path: Path) -> Iterator[dict[str, _Array]]:
    """The file's arrays by key. A bare array has the key that `np.savez` would give it."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                array = _header(file)
                if path.stat().st_size < file.tell() + math.prod(array.shape) * array.dtype.itemsize:
                    raise ValueError("it is shorter than its header says")
                yield {IMAGES: array}
        else:
            with zipfile.ZipFile(path) as archive:
                names = (name for name in archive.namelist() if name.endswith(".npy"))
                yield {name.removesuffix(".npy"): _header(archive.open(name)) for name in names}
    except OSError as error:
        raise PipelineError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, MemoryError) as error:
        raise PipelineError(
            f"{path} is damaged, or is no {path.suffix.lower()} of plain arrays ({error}). Download or save it again."
        ) from None


def _header(file: IO[bytes]) -> _Array:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return _Array(file, *read(file))


def _stacks(arrays: dict[str, _Array]) -> dict[str, _Array]:
    """The arrays with as many axes as a stack of images."""
    return {name: array for name, array in arrays.items() if len(array.shape) in (3, 4)}


def _images(path: Path, arrays: dict[str, _Array]) -> _Array:
    """`arr_0`, or else the only array that can be images."""
    stacks = _stacks(arrays)
    names = [name for name, array in stacks.items() if array.dtype == np.uint8] or list(stacks)
    if IMAGES not in names and len(names) != 1:
        found = ", ".join(f"`{name}` ({array})" for name, array in list(arrays.items())[:8]) or "no array"
        verdict = "of which several may be the images" if names else "and no images"
        remedy = (
            "Save the images to be scored alone: np.savez(path, images)."
            if names
            else "Images are one uint8 array, (N, H, W, 3). Statistics serve only as a reference, and need the keys "
            "`mu` and `sigma`: np.savez(path, mu=mean, sigma=cov)."
        )
        raise PipelineError(f"{path} holds {found}, {verdict}. {remedy}")
    array = stacks[IMAGES if IMAGES in names else names[0]]
    if array.dtype.kind == "f":
        raise PipelineError(
            f"The images in {path} are {array}, which may run from -1 to 1, 0 to 1 or 0 to 255. Save them as uint8 "
            "from 0 to 255. For -1 to 1 that is: np.savez(path, (127.5 * images + 128).clip(0, 255).astype('uint8'))."
        )
    if array.dtype != np.uint8 or array.fortran_order or array.image_shape[0] not in (1, 3) or 0 in array.shape:
        raise PipelineError(
            f"The images in {path} are {array}. Save them as uint8 from 0 to 255, grey or RGB, shaped (N, H, W, 3) "
            "or (N, 3, H, W): np.savez(path, np.ascontiguousarray(images, 'uint8'))."
        )
    if max(array.image_shape) > MAX_SIDE:
        raise PipelineError(f"The images in {path} are over {MAX_SIDE:,} pixels wide or high, the limit.")
    return array
