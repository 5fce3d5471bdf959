"""`data_info`: validates and summarises a dataset."""

from sparsebench.contract.data import DataInfo
from sparsebench.files import PathLike
from sparsebench.studies.task_references import resolve_task


def data_info(task: str, *, source: str | None = None, dataset: PathLike | None = None) -> DataInfo:
    """Validate a dataset and summarise it under a task's protocol. The arguments are those of `data info`."""
    return resolve_task(task).make_data_request(source, dataset).load_info()
