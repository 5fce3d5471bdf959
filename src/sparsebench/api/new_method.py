"""`new_method`: writes a method's file from one of the examples."""

import keyword
import re
from pathlib import Path

from sparsebench.errors import SparsebenchError
from sparsebench.files import PathLike, get_resource_directory
from sparsebench.methods.discovery import list_methods


def new_method(name: PathLike, *, on_policy: bool = False, off_policy: bool = False, torch: bool = False) -> Path:
    """Write `NAME.py`, a working method, and return its path. `name` may start with a directory."""
    path = Path(f"{str(name).removesuffix('.py')}.py")
    if not re.fullmatch(r"[A-Za-z][\w-]*", path.stem, re.ASCII):
        raise SparsebenchError(
            f"a method's name has letters, digits and _, and starts with a letter; got {path.stem!r}"
        )
    if path.exists() or path.stem in list_methods():
        raise SparsebenchError(f"{path if path.exists() else path.stem} already exists; choose another name")
    if on_policy and off_policy:
        raise SparsebenchError("a method is either on-policy or off-policy; give only one of the two options")
    family = "on_policy" if on_policy else "off_policy" if off_policy else "offline"
    example_name = f"{family}_{'torch' if torch else 'jax'}.py"
    source = (get_resource_directory("examples") / example_name).read_text("utf-8")
    class_name = re.sub(r"[_-]", "", path.stem.title())
    if keyword.iskeyword(class_name) or re.search(rf"\b{class_name}\b", source):
        class_name += "Method"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source.replace("Example", class_name), "utf-8")
    return path
