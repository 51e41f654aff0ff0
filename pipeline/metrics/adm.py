"""The `.npz` files of ADM's evaluator: images in `arr_0`, statistics in `mu` and `sigma`. Images are streamed."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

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


def has_images(path: Path) -> bool:
    with _archive(path) as archive:
        return f"{IMAGES}.npy" in archive.namelist()


def image_layout(path: Path) -> tuple[int, tuple[int, int, int]]:
    """The count and the (C, H, W) of the file's images."""
    with _archive(path) as archive:
        if not has_images(path):
            raise PipelineError(f"{path} has no {IMAGES}. Save the images as its first array: np.savez(path, images).")
        with archive.open(f"{IMAGES}.npy") as file:
            count, height, width, channels = _image_header(path, file)
    return count, (channels, height, width)


def read_images(path: Path) -> Iterator[Tensor]:
    """uint8 (n, C, H, W)."""
    with _archive(path) as archive, archive.open(f"{IMAGES}.npy") as file:
        count, *shape = _image_header(path, file)
        size = max(1, READ_BYTES // math.prod(shape))
        for start in range(0, count, size):
            rows = min(size, count - start)
            pixels = np.frombuffer(bytearray(file.read(rows * math.prod(shape))), np.uint8)
            yield torch.from_numpy(pixels.reshape(rows, *shape)).permute(0, 3, 1, 2).contiguous()


def write_images(path: Path, batches: Iterable[Tensor], count: int, shape: tuple[int, int, int]) -> None:
    """Grey images are written as RGB, which is all that ADM's evaluator reads."""
    channels = 3 if shape[0] == 1 else shape[0]
    with zipfile.ZipFile(path, "w") as archive, archive.open(f"{IMAGES}.npy", "w", force_zip64=True) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape[1:], channels)}
        npy.write_array_header_1_0(file, header)
        for batch in batches:
            file.write(batch.expand(-1, channels, -1, -1).permute(0, 2, 3, 1).numpy().tobytes())


def read_statistics(path: Path) -> Statistics | None:
    with _archive(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}
        if not {"mu", "sigma"} <= sizes.keys():
            return None
        names = sizes.keys() & {"mu", "sigma", "version", "extractor", "side"}
        if any(sizes[name] > 8 * MAX_WIDTH**2 + 4096 for name in names):
            raise PipelineError(f"{path} holds statistics of over {MAX_WIDTH:,} features, the limit.")
        arrays = {name: npy.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in names}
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
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise PipelineError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError, MemoryError) as error:
        raise PipelineError(
            f"{path} is damaged, or is no .npz of plain arrays ({error}). Download or save it again."
        ) from None


def _image_header(path: Path, file: IO[bytes]) -> tuple[int, ...]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if len(shape) == 3:
        shape = (*shape, 1)
    if dtype != np.uint8 or fortran_order or len(shape) != 4 or shape[3] not in (1, 3) or 0 in shape:
        raise PipelineError(
            f"{IMAGES} in {path} is {dtype} {shape}{' in Fortran order' * fortran_order}. Save images as uint8 from "
            "0 to 255, shaped (N, H, W, 3): np.savez(path, np.ascontiguousarray(images))."
        )
    if max(shape[1:3]) > MAX_SIDE:
        raise PipelineError(f"The images in {path} are over {MAX_SIDE:,} pixels wide or high, the limit.")
    return shape
