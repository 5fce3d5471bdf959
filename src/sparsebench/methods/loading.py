"""Runs a method's file and validates the class that it defines."""

import ast
import inspect
import sys
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from types import ModuleType

from sparsebench.contract.method import Method, OfflineMethod, OnlineMethod, find_acting_hooks
from sparsebench.errors import SparsebenchError, format_exception
from sparsebench.files import PathLike, compute_digest
from sparsebench.methods.code import find_user_modules, unload_edited_modules
from sparsebench.methods.discovery import find_method_file
from sparsebench.methods.errors import find_error_line
from sparsebench.siblings import execute_module


@dataclass(frozen=True)
class LoadedMethod:
    """A method's file as it was when it was read."""

    path: Path
    source: bytes
    method_class: type[Method]
    module_files: list[Path]  # of the user's modules that it imports

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def setting_names(self) -> set[str]:
        return {field.name for field in fields(self.method_class)}


def load_method(method: PathLike) -> LoadedMethod:
    """Read and run the file of a method given by name or by path."""
    path = find_method_file(method)
    source = path.read_bytes()
    unload_edited_modules(find_user_modules(source, directory=path.parent))
    method_class = execute_method_source(path, source)
    modules = find_user_modules(source, directory=path.parent)  # again, as the file may have changed `sys.path`
    unload_edited_modules(modules)
    return LoadedMethod(path, source, method_class, list(modules.values()))


def load_method_class(method: PathLike) -> type[Method]:
    return load_method(method).method_class


def execute_method_source(path: Path, source: bytes) -> type[Method]:
    """Run `source` as the file `path` and return the one `Method` subclass that it defines."""
    module = ModuleType(f"sparsebench_method_{compute_digest(bytes(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        # Not `import`: cached bytecode misses an edit of equal length made within one second.
        tree = ast.parse(source, path)
        execute_module(compile(tree, path, "exec"), module, path.parent)
    except (Exception, SystemExit) as error:
        line = find_error_line(path, error)
        location = f"{path}, line {line}" if line else path
        raise SparsebenchError(f"{location}: {format_exception(error)}") from error
    method_classes = {
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, OfflineMethod | OnlineMethod)
        and value.__module__ == module.__name__
    }
    if len(method_classes) != 1:
        raise SparsebenchError(
            f"{path} must define exactly one subclass of OfflineMethod, OnPolicyMethod or OffPolicyMethod, "
            f"not {len(method_classes)}"
        )
    (method_class,) = method_classes
    class_lines = {node.name: node.lineno for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    name = method_class.__name__
    _validate_method_class(method_class, f"{path}, line {class_lines.get(name, 1)}: {name}")
    return method_class


def _validate_method_class(method_class: type[Method], subject: str) -> None:
    """`subject` starts each error message."""
    if missing_hooks := sorted(getattr(method_class, "__abstractmethods__", ())):
        raise SparsebenchError(f"{subject} must define {', '.join(missing_hooks)}")
    if len(find_acting_hooks(method_class)) != 1:
        raise SparsebenchError(f"{subject} must define act or act_with_carry, and not both")
    if any(isinstance(value, Field) for value in vars(method_class).values()):
        raise SparsebenchError(f"{subject} needs @dataclass(frozen=True) above it, and a type for each setting")
    for field in fields(method_class):
        # Dataclasses ignore an override that has no type, or that is in a second base class.
        owner = next((base for base in method_class.__mro__ if field.name in vars(base)), None)
        if owner is None or field.default is MISSING or inspect.ismemberdescriptor(vars(owner)[field.name]):
            continue
        if vars(owner)[field.name] != field.default:
            raise SparsebenchError(
                f"{subject} would ignore the default that {owner.__name__} gives {field.name}; declare it in this "
                "class, with a type, under @dataclass(frozen=True)"
            )
    if required_settings := [field.name for field in fields(method_class) if field.default is MISSING]:
        raise SparsebenchError(f"{subject} must give the setting {required_settings[0]} a default")
