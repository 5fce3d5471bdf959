"""Hashes Python source, and finds the user's modules that it imports."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sparsebench.siblings import is_installed, resolve_module_name, split_module_name

HASH_LENGTH = 16


class _DocumentationRemover(ast.NodeTransformer):
    """Removes docstrings, and the arguments of `setting` that cannot affect a run."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "setting":
            node.args = [
                argument
                for index, argument in enumerate(node.args)
                if index != 1 or not isinstance(argument, ast.Constant)
            ]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ("meaning", "search")]
        return self.generic_visit(node)


@lru_cache(maxsize=256)
def hash_source(source: bytes) -> str:
    """Hash `source` without its comments, docstrings and formatting. Source that does not parse is hashed as it is."""
    try:
        # `ast.unparse` changes less between Python versions than `ast.dump`.
        normalised = ast.unparse(_DocumentationRemover().visit(ast.parse(source))).encode()
    except SyntaxError, ValueError:
        normalised = source
    return hashlib.sha256(normalised).hexdigest()[:HASH_LENGTH]


def _find_module_file(name: str) -> Path | None:
    """Return the source file of a module, or None if it has none. This imports the module's parent packages."""
    try:
        spec = find_spec(name)
    except Exception:  # `name` is an attribute, or a parent package fails to import
        return None
    return Path(spec.origin).resolve() if spec and spec.origin and spec.origin.endswith(".py") else None


def _is_user_module(name: str) -> bool:
    """Built-in method files count, because a subclass inherits their defaults."""
    package = name.partition(".")[0]
    if package == "sparsebench":
        return name.startswith("sparsebench.algorithms.")
    if split_module_name(name)[0]:
        return True
    try:
        spec = find_spec(package)
    except ImportError, ValueError:
        return False
    if spec is None:
        return False
    locations = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return any(not is_installed(Path(location).resolve()) for location in locations)


def _list_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every name that `source` may import as a module, with its parent packages."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else []):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            parts = name.split(".")
            yield from (".".join(parts[: index + 1]) for index in range(len(parts)))


def _list_user_imports(source: bytes, package: str, directory: Path | None) -> Iterator[str]:
    names = (resolve_module_name(name, directory) for name in _list_imports(source, package))
    return filter(_is_user_module, names)


def find_user_modules(
    source: bytes = b"", root_modules: Iterable[str] = (), directory: Path | None = None
) -> dict[str, Path]:
    """Return the files, by module name, of `root_modules` and of the user's modules that they or `source` import.

    Import statements are followed transitively, also inside functions. Installed libraries are not followed.
    `directory` is that of the file with `source`.
    """
    pending = [*root_modules, *_list_user_imports(source, "", directory)]
    visited: set[str] = set()
    files = {}
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        if path := _find_module_file(name):
            files[name] = path
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            pending += _list_user_imports(path.read_bytes(), package, split_module_name(name)[0])
    # The order enters the code hash, so it must not depend on the generated name of a directory's package.
    return dict(sorted(files.items(), key=lambda item: (split_module_name(item[0])[1], item[1])))


_imported_hashes: dict[Path, str] = {}


def unload_edited_modules(modules: dict[str, Path]) -> None:
    """Remove `modules` from `sys.modules` if one was edited since the last call, so that they are imported again."""
    hashes = {path: hash_source(path.read_bytes()) for path in modules.values()}
    if any(_imported_hashes.get(path, code_hash) != code_hash for path, code_hash in hashes.items()):
        for name in modules:
            sys.modules.pop(name, None)
    _imported_hashes.update(hashes)
