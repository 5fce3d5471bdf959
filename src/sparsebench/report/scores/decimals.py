"""Parses scores that are text, with a decimal point or a decimal comma."""

import re
import unicodedata
from collections.abc import Sequence

from sparsebench.errors import SparsebenchError
from sparsebench.report.scores.sheets import Field

MAX_ABSOLUTE_SCORE = 1e100
# "92 ± 2", "92 (2)" and "(2)". In accounting, the last is a negative number.
DEVIATION_PATTERN = re.compile(r"±|\+/?-|\\pm|\([\d., ]+\)")


def _parse_number(field: Field, decimal_separator: str) -> float | None:
    """Return None if `field` is invalid with `decimal_separator`. The other separator or a space may group digits."""
    value = field.number
    if value is None:
        thousands_pattern = "[ ,]" if decimal_separator == "." else "[ .]"
        integer_pattern = rf"\d*|[1-9]\d{{0,2}}({thousands_pattern}\d{{3}})+"
        pattern = rf"[-+]?(?=[{decimal_separator}]?\d)({integer_pattern})([{decimal_separator}]\d*)?([eE][-+]?\d+)?"
        text = unicodedata.normalize("NFKC", field.text).replace("\N{MINUS SIGN}", "-")
        text = f"-{text[:-1]}" if text.endswith("-") else text
        if not re.fullmatch(pattern, text):
            return None
        value = float(re.sub(thousands_pattern, "", text).replace(decimal_separator, "."))
    return value if abs(value) < MAX_ABSOLUTE_SCORE else None


def parse_scores(fields: Sequence[Field], locations: Sequence[str], delimiter: str | None) -> list[float]:
    """Parse the scores of one sheet with the one decimal separator that is valid for all of them."""
    values = {separator: [_parse_number(field, separator) for field in fields] for separator in ".,"}
    interpretations = list(zip(locations, fields, values["."], values[","], strict=True))
    for location, field, point_value, comma_value in interpretations:
        if point_value is None and comma_value is None:
            hint = "; it may be a summary, so give each seed's score" if DEVIATION_PATTERN.search(field.text) else ""
            raise SparsebenchError(f"{location}: score {field.text!r} is not a number{hint}")
    valid_separators = [separator for separator in values if None not in values[separator]]
    if not valid_separators:
        comma_location, point_location = (locations[values[separator].index(None)] for separator in ".,")
        raise SparsebenchError(f"{comma_location} has a decimal comma and {point_location} a point; use one of them")
    decimal_separator = valid_separators[0]
    if len(valid_separators) == 2:
        # As with 1.234: the separator that is conventional for `delimiter` is decimal, and the other is ambiguous.
        decimal_separator = "," if delimiter == ";" else "."
        for location, field, point_value, comma_value in interpretations:
            if point_value != comma_value and decimal_separator not in field.text:
                raise SparsebenchError(f"{location}: score {field.text!r} may have a decimal or a thousands separator")
    return [value or 0.0 for value in values[decimal_separator]]
