"""Which of the user's own source files a plug-in imports, and keeping this process's copies of them up to date."""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from .weights import stamp


def own_modules(home: str, search: Sequence[str]) -> dict[str, Path]:
    """By name, `home` (a module or a script) and the user's modules that it imports, directly or not.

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
    """What the last plug-in left in this process."""

    home: tuple[str, str] = ("", "")
    modules: dict[str, Path] = field(default_factory=dict)
    stamps: list[tuple[int, ...] | None] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # added to sys.path


_last = _Imported()


@contextmanager
def current_imports(home: str, folder: str) -> Iterator[None]:
    """Inside, the plug-in's imports look in `folder` too, and give what the files hold now.

    Unchanged modules are not run twice: some register operators, which can be done only once.
    """
    stale = (_last.home, _last.stamps) != ((home, folder), _stamps(_last.modules))
    if stale:
        _forget(_last.modules)
        sys.path[:] = [entry for entry in sys.path if entry not in _last.folders]
        _last.folders.clear()
    before = set(sys.path)
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    if stale:
        _forget(own_modules(home, sys.path))
    try:
        yield
    finally:
        _last.home, _last.modules = (home, folder), own_modules(home, sys.path)
        _last.stamps = _stamps(_last.modules)
        _last.folders |= set(sys.path) - before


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
    """Of a, a.b and a.b.c, as far as they are modules. `importlib.util.find_spec` would run the packages."""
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
    """Every name that may be a module: `from a import b` gives a.b."""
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
