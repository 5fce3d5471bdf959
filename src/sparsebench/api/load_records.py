"""`load_records`: records as a pandas DataFrame."""

from pathlib import Path

import msgspec
import pandas as pd

from sparsebench.errors import SparsebenchError
from sparsebench.files import PathLike
from sparsebench.storage.records import read_records
from sparsebench.storage.store import DEFAULT_RESULTS


def load_records(results: PathLike = DEFAULT_RESULTS) -> pd.DataFrame:
    """Return one row per run. Nested fields become columns such as `settings.bias` and `data.checksum`."""
    records = [record for record in read_records(Path(results)) if record.status != "not applicable"]
    if not records:
        raise SparsebenchError(f"there are no records in {results}")
    return pd.json_normalize([msgspec.to_builtins(record) | {"data_source": record.data_source} for record in records])
