"""Fingerprints of plug-ins. An option that names a file or a model's folder counts by content, not by path."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .user_code import plugin_files
from .weights import file_digest, fingerprint

_WEIGHTS = {".bin", ".ckpt", ".h5", ".msgpack", ".npz", ".onnx", ".pickle", ".pkl", ".pt", ".pth", ".safetensors"}
_SETTINGS = {".json", ".npy", ".py", ".toml", ".yaml", ".yml"}
_CONFIGS = ("config.json", "scheduler_config.json")


def named_file(value: Any) -> Path | None:
    return path if (path := _path(value)) and os.path.isfile(path) else None  # noqa: PTH113  (never raises)


def named_files(value: Any) -> list[Path]:
    """The file that `value` names, or the weights and settings in the model's folder that it names.

    Logs, pictures and a training run's checkpoints in that folder do not count. Nor does a folder without weights, or
    one that holds the current folder, which is more than a model's.
    """
    if file := named_file(value):
        return [file]
    folder = _path(value)
    if folder is None or not os.access(folder, os.R_OK) or not folder.is_dir():
        return []
    if Path.cwd().is_relative_to(folder.resolve()):
        return []
    parts = [part for part in folder.iterdir() if any(named_file(str(part / name)) for name in _CONFIGS)]
    files = [file for part in (folder, *parts) for file in part.glob("[!.]*")]
    files = [file for file in files if file.suffix.lower() in _WEIGHTS | _SETTINGS and file.is_file()]
    return sorted(files) if any(file.suffix.lower() in _WEIGHTS for file in files) else []


def content(value: Any) -> Any:
    """The digests of the files that `value` names, or `value` itself if it names none."""
    if file := named_file(value):
        return file_digest(file)
    files = named_files(value)
    return {file.relative_to(Path(value).expanduser()).as_posix(): file_digest(file) for file in files} or value


def _path(value: Any) -> Path | None:
    # Path.expanduser raises on text that begins with ~ but names no user.
    return Path(os.path.expanduser(value)) if isinstance(value, str) and "\0" not in value else None  # noqa: PTH111


def plugin_fingerprint(source: str, setting: str, options: Mapping[str, Any]) -> str:
    """A hash of the function's name, its code and its options, wherever their files lie."""
    name, code = source.rpartition(":")[2], sorted(map(file_digest, plugin_files(source, setting)))
    return f"{name} {fingerprint(code, {key: content(value) for key, value in options.items()})}"
