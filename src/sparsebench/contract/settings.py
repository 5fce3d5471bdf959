"""Declaration, validation and resolution of a method's settings (hyperparameters)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from sparsebench.errors import SparsebenchError, make_unknown_name_error

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Weight = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Dropout = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Layers = tuple[Count, ...]


def setting[Value](
    default: Value,
    meaning: str,
    *,
    tasks: Mapping[str, Value] | None = None,
    dense: Mapping[str, Value] | None = None,
    search: Sequence[Value] = (),
    previously: Value | None = None,
) -> Value:
    """Declare a hyperparameter.

    Args:
        default: the value, unless `tasks` or the user overrides it.
        meaning: a one-line description with the paper's symbol, shown by `sparsebench list settings`.
        tasks: defaults by task pattern, such as `adroit/*`. The last match wins.
        dense: like `tasks`, but only with the dense reward, where it takes precedence.
        search: the search space for tuning.
        previously: the value for a checkpoint that was saved before this setting existed, if it is not the default.
    """
    metadata = {
        "meaning": meaning,
        "tasks": tasks or {},
        "dense": dense or {},
        "search": tuple(search),
        "previously": previously,
    }
    return dataclasses.field(default=default, metadata=metadata)


def resolve_settings[MethodType](
    method_class: type[MethodType],
    method_name: str,
    task_name: str,
    overrides: Mapping[str, Any],
    reward: str = "sparse",
) -> MethodType:
    """Instantiate `method_class` with its defaults for the task, and `overrides` given as values or as strings."""
    fields = {field.name: field for field in dataclasses.fields(method_class)}  # type: ignore[arg-type]
    values = {
        field.name: value
        for field in fields.values()
        for key in (["tasks", "dense"] if reward == "dense" else ["tasks"])
        for pattern, value in field.metadata.get(key, {}).items()
        if fnmatchcase(task_name, pattern)
    }
    annotations = get_type_hints(method_class, include_extras=True)
    for name, value in overrides.items():
        if name not in fields:
            raise make_unknown_name_error(f"{method_name} setting", name, fields)
        values[name] = _convert_setting(name, value, annotations[name])
    return method_class(**values)


def get_previous_values(method_class: Any) -> dict[str, Any]:
    """Return the `previously` value of each setting that has one."""
    values = {field.name: field.metadata.get("previously") for field in dataclasses.fields(method_class)}
    return {name: value for name, value in values.items() if value is not None}


def _parse_setting(text: str, annotation: Any) -> Any:
    """Parse a value of `--set`: a number, a word, comma-separated items, or JSON for anything else."""
    alternatives = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    if text.lower() in ("none", "null") and NoneType in alternatives:
        return None
    if text.startswith(("[", "{")) and str not in alternatives:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text)
    if any(get_origin(alternative) is tuple for alternative in alternatives):
        return text.strip("()[]").replace(",", " ").split()
    if float in (annotation, *get_args(annotation)):
        return float(text)  # msgspec parses only JSON numbers, which exclude ".5"
    return text


def _convert_setting(name: str, raw_value: Any, annotation: Any) -> Any:
    """Convert `raw_value` to the type `annotation`, and validate it against that type's constraints."""
    value = raw_value.item() if hasattr(raw_value, "item") else raw_value  # a NumPy scalar
    if get_origin(annotation) is Literal and isinstance(value, str) and value not in get_args(annotation):
        raise make_unknown_name_error(f"{name} value", value, map(str, get_args(annotation)))
    try:
        if isinstance(value, str):
            value = _parse_setting(value, annotation)
        value = msgspec.convert(value, annotation, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise SparsebenchError(f"setting {name} cannot be {raw_value!r}: {error}") from error
    if isinstance(value, float) and not math.isfinite(value):
        raise SparsebenchError(f"setting {name} cannot be {raw_value!r}: it must be finite")
    return value
