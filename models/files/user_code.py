"""Runs a plug-in, named as `FILE.py:function` or `package.module:function`, from the code that its files hold now."""

import ast
import importlib
import importlib.util
import os
import re
import runpy
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .weights import stamp

_NAME = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<function>\w+)")


def names_plugin(source: str) -> bool:
    return _NAME.fullmatch(source) is not None


def plugin_function(source: str, setting: str) -> Callable[..., Any]:
    """Imports the function that the config key `setting` names. Its errors are reported with the user's line."""
    home, _, name = source.rpartition(":")
    imports = partial(_current_imports, _imported[setting], home, str(plugin_folder(source, setting)))
    try:
        with imports():
            if home.endswith(".py"):
                names = runpy.run_path(os.path.expanduser(home), run_name="xyzflow_plugin")  # noqa: PTH111
            else:
                names = vars(importlib.import_module(home))
    except Exception as error:
        raise ModelError(f"Importing {home} failed: {_cause(error)}. Check {setting}.") from error
    if not callable(function := names.get(name)):
        raise ModelError(f"{home} has no function {name}. Check {setting}.")

    @wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            with imports():
                return function(*arguments, **options)
        except Exception as error:
            section = setting.partition(".")[0]
            raise ModelError(f"{source} failed: {_cause(error)}. Check it, and {section}.options.") from error

    return call


def plugin_folder(source: str, setting: str) -> Path:
    """The folder in which the plug-in's own imports are looked for."""
    home = source.rpartition(":")[0]
    if not home.endswith(".py"):
        return Path.cwd()
    if not os.path.isfile(script := os.path.expanduser(home)):  # noqa: PTH111, PTH113  (these never raise)
        raise ModelError(f"There is no file {home}. Check {setting}: it is relative to {Path.cwd()}.")
    return Path(script).resolve().parent


def plugin_files(source: str, setting: str) -> list[Path]:
    """The plug-in's own file, and those of the user's that it imports."""
    search = _search_path(str(plugin_folder(source, setting)))
    return sorted(set(own_modules(source.rpartition(":")[0], search).values()))


def _cause(error: Exception) -> str:
    """An error's message, with the line of the user's code that raised it."""
    machinery = (__file__, runpy.__file__, importlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in frames if f.filename not in machinery and not f.filename.startswith("<")), None)
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}, line {frame.lineno})" if frame else "")


def own_modules(home: str, search: Sequence[str]) -> dict[str, Path]:
    """The files, by module name, of `home` (a module or a script) and all the user's modules that it imports.

    Import statements are read, not run, so those inside functions count, and `sys.modules` plays no part.
    `search` stands for `sys.path`.
    """
    script = home.endswith(".py")
    found = {home: Path(home).expanduser().resolve()} if script else {}
    waiting = list(_imports(found[home], "", stamp(found[home]))) if script else [home]
    package = None if script else home.partition(".")[0]  # the user's own, even if it is installed
    seen = set(waiting)
    while waiting:
        for name, spec in _specs(waiting.pop(), search):
            if not spec.has_location or not (file := Path(str(spec.origin)).resolve()).is_file():
                continue
            if _installed(file) and name.partition(".")[0] != package:
                break
            found[name] = file
            parent = name if spec.submodule_search_locations else name.rpartition(".")[0]
            waiting += (new := _imports(file, parent, stamp(file)) - seen)
            seen |= new
    return found


@dataclass
class _Imported:
    """What the last plug-in of one kind left in this process."""

    home: tuple[str, str] = ("", "")
    modules: dict[str, Path] = field(default_factory=dict)
    stamps: list[tuple[int, ...] | None] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # added to sys.path


_imported: dict[str, _Imported] = defaultdict(_Imported)  # by config key


@contextmanager
def _current_imports(last: _Imported, home: str, folder: str) -> Iterator[None]:
    """Lets the plug-in import from `folder`, and has its modules imported anew if their files have changed.

    Unchanged modules are not run twice: some register operators, which can be done only once.
    """
    stale = (last.home, last.stamps) != ((home, folder), _stamps(last.modules))
    if stale:
        _forget(last.modules)
        sys.path[:] = [entry for entry in sys.path if entry not in last.folders]
        last.folders.clear()
    before = set(sys.path)
    sys.path[:] = _search_path(folder)
    importlib.invalidate_caches()
    modules = own_modules(home, sys.path)
    _forget(modules if stale else {name: file for name, file in modules.items() if _is_anothers(name, file)})
    try:
        yield
    finally:
        last.home, last.modules = (home, folder), own_modules(home, sys.path)
        last.stamps = _stamps(last.modules)
        last.folders |= set(sys.path) - before


def _search_path(folder: str) -> list[str]:
    """`sys.path` with `folder`, ahead of those that other plug-ins added, whose modules may have the same names."""
    others = {entry for last in _imported.values() if last.home[1] != folder for entry in last.folders} - {folder}
    return sorted(dict.fromkeys([*sys.path, folder]), key=others.__contains__)


def _is_anothers(name: str, file: Path) -> bool:
    loaded = getattr(sys.modules.get(name), "__file__", None)
    return loaded is not None and Path(loaded).resolve() != file


def _stamps(modules: dict[str, Path]) -> list[tuple[int, ...] | None]:
    return [stamp(file) if file.exists() else None for file in modules.values()]


def _forget(modules: dict[str, Path]) -> None:
    for name, file in modules.items():
        if file.suffix != ".py":
            continue  # a compiled extension cannot be loaded twice
        sys.modules.pop(name, None)
        while "." in name:  # a package without __init__.py has no file, but keeps its folders and its submodules
            name = name.rpartition(".")[0]
            sys.modules.pop(name, None)
        with suppress(OSError):
            # Python trusts bytecode by the source's size and whole seconds, and so misses a quick edit.
            bytecode = Path(importlib.util.cache_from_source(str(file)))
            if bytecode.stat().st_mtime_ns <= file.stat().st_ctime_ns:
                bytecode.unlink()


def _specs(name: str, search: Sequence[str]) -> Iterator[tuple[str, ModuleSpec]]:
    """The specs of a, a.b and a.b.c, as far as they exist. `importlib.util.find_spec` would run the packages."""
    parts = name.split(".")
    if parts[0] in {"xyzflow", "__main__", *sys.stdlib_module_names}:
        return
    for depth, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, list(search))
        if spec is None and depth == 1:  # an editable install may bring a finder of its own
            others = (finder.find_spec(part, None) for finder in sys.meta_path if finder is not PathFinder)
            spec = next(filter(None, others), None)
        if spec is None:
            return
        search = list(spec.submodule_search_locations or ())
        yield ".".join(parts[:depth]), spec


def _installed(file: Path) -> bool:
    libraries = (Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib"))
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(map(file.is_relative_to, libraries))


@lru_cache(maxsize=1024)
def _imports(file: Path, package: str, _stamp: tuple[int, ...]) -> frozenset[str]:
    """The names that a file imports and that may be modules: `from a import b` gives a.b."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # importing it will say so, with the line
        return frozenset()
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                names += ["." * node.level + f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)) if file.stem == "__init__":
                names += [f".{item.value!s}" for item in items if isinstance(item, ast.Constant)]  # for `import *`
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"),
                [ast.Constant(str(name)), *_],
            ):
                names.append(name)
    absolute = set()
    for name in names:
        with suppress(ImportError):  # a relative import outside any package
            absolute.add(importlib.util.resolve_name(name, package))
    return frozenset(absolute)
