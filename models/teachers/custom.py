"""A user's own teacher, named as `package.module:function` or `file.py:function`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..autoencoder import decoded_shape, describe_autoencoder
from ..errors import ModelError
from ..files.plugin_options import content, named_file, named_files
from ..files.user_code import own_modules, plugin_folder, plugin_function
from ..files.weights import fingerprint, stamp
from .base import Teacher, TeacherFacts

SETTING = "teacher.source"


class _Described(NamedTuple):
    facts: TeacherFacts
    search: list[str]  # sys.path, as the plug-in left it
    stamps: object


_described: dict[str, _Described] = {}


def open_plugin(source: str, options: Mapping[str, Any]) -> Teacher:
    return _build(source, plugin_function(source, SETTING), options)


def describe_plugin(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    """Builds the teacher to learn its shape and weights. The result is cached until one of its files changes."""
    home, call = source.rpartition(":")[0], repr((source, sorted(options.items()), Path.cwd()))

    def stamps(search: list[str]) -> object:
        files = [
            *own_modules(home, search).values(),
            *(file for value in options.values() for file in named_files(value)),
        ]
        return {file: stamp(file) for file in files}

    plugin_folder(source, SETTING)  # refuses a file that is gone
    if (known := _described.get(call)) is None or known.stamps != stamps(known.search):
        facts = _describe(source, options)
        known = _described[call] = _Described(facts, list(sys.path), stamps(sys.path))
    return known.facts


def _describe(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    teacher = _build(source, function := plugin_function(source, SETTING), options)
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
        teacher.has_features,
        teacher.takes_guidance,
        teacher.has_predictions,
        modules=tuple(sorted(set(own_modules(home, sys.path).values()) - files)),
        former_fingerprint=fingerprint(name, (program, by_path), tensors, shape, classes, latent),
    )


def _build(source: str, function: Callable[..., Any], options: Mapping[str, Any]) -> Teacher:
    teacher = function(**options)
    if not isinstance(teacher, Teacher):
        raise ModelError(
            f"{source} returned a {type(teacher).__name__}. It must return an xyzflow.models.teachers.base.Teacher."
        )
    shape = tuple(getattr(teacher, "shape", ()))
    if len(shape) != 3 or shape[1] != shape[2] or not teacher.classes:
        raise ModelError(f"{source} must set `shape` to (channels, side, side), not {shape}, and have a class or more.")
    return teacher
