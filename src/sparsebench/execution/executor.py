"""The protocol that the local and Slurm executors implement."""

import atexit
import gc
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

# Every run gets one thread, so its result does not depend on the number of workers.
SINGLE_THREAD_ENVIRONMENT = {
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # otherwise the first command takes most of a GPU's memory
}
CPU_ENVIRONMENT = SINGLE_THREAD_ENVIRONMENT | {"JAX_PLATFORMS": "cpu"}
# Workers start with `python -m`, which would let a method file in the working directory shadow a library.
SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"
GARBAGE_COLLECTION_THRESHOLD = 100_000  # allocations


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # its extensions print every uncollected object as a leak
        gc.freeze()


def configure_garbage_collector() -> None:
    """Collect rarely, and not at exit. Imports and tracing create many long-lived objects, which each pass visits."""
    gc.set_threshold(GARBAGE_COLLECTION_THRESHOLD)
    atexit.register(_skip_final_collection)


@dataclass(frozen=True, eq=False)
class Job:
    """`function` is called in another process, with a callback that forwards its arguments to `on_progress`."""

    function: Callable[[Callable[..., None]], Any]
    affinity: Hashable = None  # jobs with the same value are cheaper on the same worker


class Executor(Protocol):
    def run(self, jobs: Sequence[Job], on_progress: Callable[..., None]) -> Iterator[tuple[Job, Future[Any]]]:
        """Yield each job with its completed future. `on_progress` gets the job, then the callback's arguments.

        If a job raises or its process dies, its future raises `SparsebenchError`, and the other jobs continue.
        """
        ...
