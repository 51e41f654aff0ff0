"""A user's own teacher, named as `package.module:function` or `file.py:function`."""

import importlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..autoencoder import describe_autoencoder
from ..errors import ModelError
from ..files.user_code import current_imports, own_modules
from ..files.weights import fingerprint, stamp
from .base import Teacher
from .facts import TeacherFacts, decoded_shape
from .options import content, named_file, named_files

_NAME = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<function>\w+)")


class _Described(NamedTuple):
    facts: TeacherFacts
    search: list[str]  # sys.path, as the plug-in left it
    stamps: object


_described: dict[str, _Described] = {}


def names_plugin(source: str) -> bool:
    return _NAME.fullmatch(source) is not None


def open_plugin(source: str, options: Mapping[str, Any]) -> Teacher:
    return _open(source, options)[1]


def describe_plugin(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    """Only the teacher itself knows its shape and weights, so it is built: once, until one of its files changes."""
    home, call = source.rpartition(":")[0], repr((source, sorted(options.items()), Path.cwd()))

    def stamps(search: list[str]) -> object:
        files = [
            *own_modules(home, search).values(),
            *(file for value in options.values() for file in named_files(value)),
        ]
        return {file: stamp(file) for file in files}

    _folder(home)  # refuses a file that is gone
    if (known := _described.get(call)) is None or known.stamps != stamps(known.search):
        facts = _describe(source, options)
        known = _described[call] = _Described(facts, list(sys.path), stamps(sys.path))
    return known.facts


def _describe(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    function, teacher = _open(source, options)
    autoencoder = teacher.autoencoder.source if teacher.autoencoder else None
    if teacher.autoencoder and autoencoder is None:
        raise ModelError(f"{source} must make its autoencoder with `Autoencoder.load`, so that other stages can too.")
    home, _, name = source.rpartition(":")
    code = [home if home.endswith(".py") else sys.modules[home].__file__]
    code += [getattr(inspect.getmodule(part), "__file__", None) for part in (function, type(teacher))]
    latent = describe_autoencoder(autoencoder) if autoencoder else None
    shape, classes = (teacher.shape[0], teacher.shape[1], teacher.shape[2]), tuple(map(str, teacher.classes))
    files = {path.resolve() for path in map(named_file, code) if path}
    program, tensors = sorted({content(file) for file in code if file}), teacher.fingerprint()
    contents = {key: content(value) for key, value in options.items()}
    by_path = {key: options[key] if isinstance(value, dict) else value for key, value in contents.items()}
    return TeacherFacts(
        fingerprint(name, (program, contents), tensors, shape, len(classes), latent),
        shape,
        decoded_shape(shape, latent.downscale if latent else None),
        classes,
        autoencoder,
        teacher.lends_features,
        teacher.takes_guidance,
        modules=tuple(sorted(set(own_modules(home, sys.path).values()) - files)),
        former_fingerprint=fingerprint(name, (program, by_path), tensors, shape, classes, latent),
    )


def _open(source: str, options: Mapping[str, Any]) -> tuple[Callable[..., Any], Teacher]:
    home, _, name = source.rpartition(":")
    with current_imports(home, str(_folder(home))):
        function = _function(home, name)
        return function, _build(source, function, options)


def _folder(home: str) -> Path:
    """Where the plug-in's neighbours lie."""
    if not home.endswith(".py"):
        return Path.cwd()
    if (script := named_file(home)) is None:
        raise ModelError(f"There is no file {home}. Check teacher.source: it is relative to {Path.cwd()}.")
    return script.resolve().parent


def _function(home: str, name: str) -> Callable[..., Any]:
    script = named_file(home) if home.endswith(".py") else None
    try:
        names = (
            runpy.run_path(str(script), run_name="xyzflow_plugin") if script else vars(importlib.import_module(home))
        )
    except Exception as error:
        raise ModelError(f"Importing {home} failed: {_cause(error)}. Check teacher.source.") from error
    if not callable(names.get(name)):
        raise ModelError(f"{home} has no function {name}. Check teacher.source.")
    return names[name]


def _build(source: str, function: Callable[..., Any], options: Mapping[str, Any]) -> Teacher:
    try:
        teacher = function(**options)
    except Exception as error:
        raise ModelError(f"{source} failed: {_cause(error)}. Check it, and teacher.options.") from error
    if not isinstance(teacher, Teacher):
        raise ModelError(
            f"{source} returned a {type(teacher).__name__}. It must return an xyzflow.models.teachers.base.Teacher."
        )
    shape = tuple(getattr(teacher, "shape", ()))
    if len(shape) != 3 or shape[1] != shape[2] or not teacher.classes:
        raise ModelError(f"{source} must set `shape` to (channels, side, side), not {shape}, and have a class or more.")
    return teacher


def _cause(error: Exception) -> str:
    """With the line of the user's code at which it happened."""
    machinery = (__file__, runpy.__file__, importlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames if f.filename not in machinery and not f.filename.startswith("<")), None)
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}, line {frame.lineno})" if frame else "")
