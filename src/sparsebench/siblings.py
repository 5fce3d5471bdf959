"""Imports sibling modules: those in the directory of a user's method or study file.

`sys.path` is not changed. Each directory is a package with a generated name, and an `import` statement in one of its
files looks there first. So two directories can each have a `helper.py`, and no library ever imports one by mistake.
"""

import builtins
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sparsebench.files import compute_digest

PACKAGE_PREFIX = "sparsebench_siblings_"

_directories: dict[str, Path] = {}  # by package name
_environment_specs: dict[Path, dict[str, Any]] = defaultdict(dict)  # what each directory registered with Gymnasium


def _get_site_directories() -> list[Path]:
    return [Path(directory).resolve() for directory in (site.getusersitepackages(), *site.getsitepackages())]


@cache
def _get_library_directories() -> list[Path]:
    return [Path(sysconfig.get_path("stdlib")).resolve(), *_get_site_directories()]


def is_installed(path: Path) -> bool:
    """Return whether the resolved `path` is in the standard library or in a site-packages directory."""
    return "site-packages" in path.parts or any(map(path.is_relative_to, _get_library_directories()))


@cache
def _get_editable_directories() -> set[Path]:
    """Return the directories that `.pth` files add to `sys.path`, as `pip install -e` does."""
    return {
        (directory / line.strip()).resolve()
        for directory in _get_site_directories()
        for path in directory.glob("*.pth")
        for line in path.read_text("utf-8", errors="replace").splitlines()
        if line.strip() and not line.startswith(("#", "import"))
    }


def _is_library(name: str) -> bool:
    """Return whether the top-level module `name` is standard or installed, also in editable mode."""
    if name in sys.stdlib_module_names or name == "sparsebench":
        return True
    directories = [Path(entry).resolve() for entry in sys.path]
    library_path = [str(path) for path in directories if is_installed(path) or path in _get_editable_directories()]
    return any(
        finder.find_spec(name, library_path if finder is PathFinder else None) is not None for finder in sys.meta_path
    )


def _list_locations(spec: ModuleSpec) -> list[Path]:
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return [Path(location).resolve() for location in locations]


def _needs_generated_package(name: str, directory: Path) -> bool:
    """Return whether the top-level module `name` is in `directory`, and a plain import would not give that one."""
    sibling = PathFinder.find_spec(name, [str(directory)])
    if sibling is None or _is_library(name):
        return False
    try:
        importable = find_spec(name)
    except ValueError:  # it is imported, and has no spec
        return True
    if importable is None:
        return True
    if sibling.origin is None:  # a directory without `__init__.py`, which any module outranks
        return importable.origin is None and (directory / name).resolve() not in _list_locations(importable)
    return _list_locations(sibling) != _list_locations(importable)


def _get_package_name(directory: Path) -> str:
    return PACKAGE_PREFIX + compute_digest(bytes(directory))[:12]


def resolve_module_name(name: str, directory: Path | None) -> str:
    """Return the importable name of the module that a file in the resolved `directory` calls `name`."""
    if directory is None:
        return name
    package, top_level_name = _get_package_name(directory), name.partition(".")[0]
    if f"{package}.{top_level_name}" not in sys.modules and not _needs_generated_package(top_level_name, directory):
        return name
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(directory)]
        sys.modules[package] = module_from_spec(spec)
        _directories[package] = directory
    if _SiblingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SiblingFinder)
    return f"{package}.{name}"


def split_module_name(name: str) -> tuple[Path | None, str]:
    """Return the arguments of `resolve_module_name` that give `name`. The directory is None for a plain name."""
    package, _, remainder = name.partition(".")
    return (_directories[package], remainder) if package in _directories else (None, name)


def import_sibling(name: str, directory: Path | None) -> ModuleType:
    """Import the module that a file in `directory` calls `name`. The error for a missing one says where to put it."""
    try:
        return import_module(resolve_module_name(name, directory))
    except ModuleNotFoundError as error:
        _add_hint(error, name, directory)
        raise


def _describe_ignored_sibling(top_level_name: str, directory: Path) -> str | None:
    sibling = PathFinder.find_spec(top_level_name, [str(directory)])
    if sibling and sibling.origin and _is_library(top_level_name):
        return f"{sibling.origin} is ignored because a library has the same name, so rename it"
    return None


def _add_hint(error: ImportError, name: str, directory: Path | None) -> None:
    """Extend the message of `error`, unless another import statement than that of `name` raised it."""
    _, failed_name = split_module_name(error.name or "")
    top_level_name = name.partition(".")[0]
    if directory is None or failed_name.partition(".")[0] != top_level_name or hasattr(error, "has_hint"):
        return
    vars(error)["has_hint"] = True
    error.msg = str(error).replace(f"{_get_package_name(directory)}.", "")
    if hint := _describe_ignored_sibling(top_level_name, directory):
        error.msg += f"; {hint}"
    elif isinstance(error, ModuleNotFoundError) and failed_name == top_level_name:
        error.msg += f"; install it, or put {top_level_name}.py in {directory}"


def _run_import_statement(
    directory: Path, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    """`builtins.__import__` for the files in `directory`."""
    if level:
        return builtins.__import__(name, globals, locals, fromlist, level)
    resolved_name = resolve_module_name(name, directory)
    try:
        module = builtins.__import__(resolved_name, globals, locals, fromlist)
    except ImportError as error:
        _add_hint(error, name, directory)
        raise
    missing_names = [item for item in fromlist or () if item != "*" and not hasattr(module, item)]
    if missing_names and (hint := _describe_ignored_sibling(name.partition(".")[0], directory)):
        raise ImportError(f"cannot import name {missing_names[0]!r} from {name!r}; {hint}")
    if resolved_name == name or fromlist:
        return module
    return sys.modules[resolve_module_name(name.partition(".")[0], directory)]  # `import a.b` binds `a`


def _get_gymnasium_registry() -> dict[str, Any]:
    return getattr(sys.modules.get("gymnasium"), "registry", {})


def execute_module(code: CodeType, module: ModuleType, directory: Path) -> None:
    """Run `code` in `module`, where `import` statements find the modules in `directory`, also inside functions."""
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_run_import_statement, directory)}
    previous_specs = dict(_get_gymnasium_registry())
    exec(code, vars(module))
    # Gymnasium has one registry, in which two directories may use the same id, and it imports entry points itself.
    registry = _get_gymnasium_registry()
    for environment_id, spec in registry.items():
        if spec is not previous_specs.get(environment_id):
            _environment_specs[directory][environment_id] = spec
            for layer in spec, *spec.additional_wrappers:
                if isinstance(layer.entry_point, str):
                    module_name, separator, attribute = layer.entry_point.partition(":")
                    layer.entry_point = resolve_module_name(module_name, directory) + separator + attribute
    registry.update(previous_specs)


@contextmanager
def use_environment_specs(directory: Path | None) -> Iterator[None]:
    """Give the ids that the modules in `directory` registered with Gymnasium their own specs."""
    registry = _get_gymnasium_registry()
    previous_specs = dict(registry)
    registry.update(_environment_specs[directory] if directory else {})
    try:
        yield
    finally:
        registry.update(previous_specs)


class _SiblingLoader(SourceFileLoader):
    """Uses no cached bytecode, which would be written to the user's directory and can miss an edit."""

    def exec_module(self, module: ModuleType) -> None:
        directory, _ = split_module_name(self.name)
        assert directory
        execute_module(self.source_to_code(self.get_data(self.path), self.path), module, directory)


class _SiblingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(PACKAGE_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SiblingLoader(name, spec.loader.path)
        return spec
