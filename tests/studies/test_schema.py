"""A printed setting parses back to its value."""

from dataclasses import make_dataclass
from typing import Literal

import pytest

from sparsebench.contract.settings import Layers, Positive, resolve_settings
from sparsebench.storage.config import json_round_trip
from sparsebench.studies.schema import format_setting_value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Positive, 1e-7),
        (bool, False),
        (Layers, (8, 8)),
        (Layers, ()),
        (Layers | None, (8,)),
        (Positive | None, None),
        (int | None, 3),
        (str, "a b,[c]"),
        (Literal["none", "both"], "none"),
        (tuple[str, ...], ("a b", "c,d")),
        (tuple[Layers, ...], ((1, 2), (3,))),
        (dict[str, float], {"a": 0.5}),
    ],
)
def test_formatted_setting_parses_to_its_value(annotation, value):
    text = format_setting_value(json_round_trip({"value": value})["value"])
    assert (
        resolve_settings(make_dataclass("Method", [("value", annotation)]), "method", "task", {"value": text}).value
        == value
    )
