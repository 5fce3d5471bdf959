"""Locates or downloads the official datasets: Minari's Adroit and PointMaze, and D4RL's locomotion.

They are stored in the user's Minari and D4RL directories, not in the cache, so an existing file is never deleted or
replaced. A download is moved there only after its hash or its content has been validated.
"""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from sparsebench.data.minari_format import ARROW_FORMATS, validate_minari_hdf5, validate_minari_metadata
from sparsebench.data.paths import MINARI_HDF5_FILE, MINARI_METADATA_FILE, get_minari_root
from sparsebench.errors import DataError, format_exception
from sparsebench.files import atomic_write_path, compute_digest, get_cache_directory
from sparsebench.tasks.base import Task

MINARI_HOST_URL = "https://huggingface.co"
D4RL_BASE_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
# The hashes that TensorFlow Datasets records for these URLs, in tensorflow_datasets/d4rl/d4rl_mujoco_*/checksums.tsv
# at commit 551ab5bbd401b3a6b83611dedb83b04f07400057 of github.com/tensorflow/datasets.
D4RL_SHA256 = {
    "halfcheetah_medium-v2.hdf5": "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0",
    "halfcheetah_medium_expert-v2.hdf5": "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06",
    "hopper_medium-v2.hdf5": "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0",
    "hopper_medium_expert-v2.hdf5": "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26",
    "walker2d_medium-v2.hdf5": "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda",
    "walker2d_medium_expert-v2.hdf5": "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04",
}
TIMEOUT_SECONDS = 20
RETRY_COUNT = 2  # pooch waits 1 s before the first retry, and 2 s before the second
TRANSIENT_CLIENT_STATUS_CODES = (408, 429)


class DownloadError(Exception):
    """A failed download. Pooch does not retry it."""


def locate_official_dataset(task: Task) -> tuple[str, Path]:
    """Return the name and the local path of the official dataset of `task`. Download it if it is missing."""
    if file_name := task.d4rl_file_name:
        return file_name, _fetch_d4rl_file(file_name)
    assert task.minari_dataset_id, f"{task.name} has no official data"
    return task.minari_dataset_id, _fetch_minari_dataset(task.minari_dataset_id, task)


def _fetch_d4rl_file(file_name: str) -> Path:
    path = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / file_name
    base_url = (os.environ.get("SPARSEBENCH_D4RL_URL") or D4RL_BASE_URL).rstrip("/")
    with _stage_missing_files(file_name, path, [path], root_variable="D4RL_DATASET_DIR") as staged_paths:
        if staged_paths:
            download_file(f"{base_url}/{file_name}", staged_paths[path], sha256=D4RL_SHA256[file_name])
    return path


def _fetch_minari_dataset(dataset_id: str, task: Task) -> Path:
    """Download the missing files. The URLs name a branch, whose content can change, so no hash is pinned."""
    directory = get_minari_root() / dataset_id
    metadata_path, hdf5_path = directory / "data" / MINARI_METADATA_FILE, directory / "data" / MINARI_HDF5_FILE
    if _is_arrow_dataset(metadata_path):
        return directory
    host_url = (os.environ.get("HF_ENDPOINT") or MINARI_HOST_URL).rstrip("/")
    namespace, _, relative_id = dataset_id.partition("/")
    base_url = f"{host_url}/datasets/farama-minari/{namespace}/resolve/main/{relative_id}/data"
    paths = [metadata_path, hdf5_path]
    with _stage_missing_files(dataset_id, directory / "data", paths, "MINARI_DATASETS_PATH") as staged_paths:
        if metadata_path in staged_paths:
            metadata_path = staged_paths[metadata_path]
            url = f"{base_url}/{MINARI_METADATA_FILE}"
            download_file(url, metadata_path, validate=lambda path: validate_minari_metadata(path, task))
        elif staged_paths:
            _validate_existing_file(metadata_path, lambda path: validate_minari_metadata(path, task))
        if hdf5_path in staged_paths:
            url = f"{base_url}/{MINARI_HDF5_FILE}"
            download_file(url, staged_paths[hdf5_path], validate=lambda path: validate_minari_hdf5(path, metadata_path))
        elif staged_paths:
            _validate_existing_file(hdf5_path, lambda path: validate_minari_hdf5(path, metadata_path))
    return directory


def _is_arrow_dataset(metadata_path: Path) -> bool:
    """Return whether `metadata_path` belongs to a dataset that has no HDF5 file."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(metadata_path.read_bytes())["data_format"] in ARROW_FORMATS
    return False


def _validate_existing_file(path: Path, validate: Callable[[Path], None]) -> None:
    try:
        validate(path)
    except Exception as error:
        raise DataError(
            f"{path} is damaged or belongs to another dataset ({format_exception(error)}); "
            "delete it to download it again"
        ) from error


@contextmanager
def _stage_missing_files(name: str, target: Path, paths: list[Path], root_variable: str) -> Iterator[dict[Path, Path]]:
    """Yield a temporary path for each of `paths` that does not exist. On success, move them all into position.

    On failure, remove them and the directories that were created for them.

    Args:
        name: the dataset's name.
        target: the dataset's file or directory.
        root_variable: the environment variable that sets the dataset's root directory, for the error message.
    """
    with FileLock(get_cache_directory("locks") / f"download-{compute_digest(bytes(target))[:16]}.lock"):
        missing_paths = [path for path in paths if not os.path.lexists(path)]
        new_directories = [directory for directory in paths[0].parents if not directory.exists()]
        try:
            with ExitStack() as stack:
                yield {path: stack.enter_context(atomic_write_path(path)) for path in missing_paths}
                if existing_paths := [path for path in missing_paths if os.path.lexists(path)]:
                    raise DataError(f"another program created {existing_paths[0]} during the download; run again")
        except (DownloadError, OSError) as error:
            cause = error if isinstance(error, DownloadError) else f"({format_exception(error)})"
            raise DataError(
                f"the official dataset {name} is not at {target} and could not be downloaded {cause}; "
                f"copy it there, set {root_variable} to the directory that contains {name}, "
                "or train on your own data with --dataset"
            ) from error
        finally:
            for directory in new_directories:
                with suppress(OSError):  # it is not empty
                    directory.rmdir()
    if missing_paths:
        print(f"downloaded {name} to {target}", file=sys.stderr)


def download_file(
    url: str, path: Path, *, sha256: str | None = None, validate: Callable[[Path], None] | None = None
) -> None:
    """Download `url` to the new file `path`, or raise `DownloadError`.

    A server error, an interrupted transfer, another hash than `sha256` and an exception of `validate` are retried.
    A client error and a failure to connect are not, so that an offline machine fails at once.
    """
    import pooch
    from urllib3.exceptions import MaxRetryError

    def download(url: str, output_file: str, repository: Any) -> None:
        Path(output_file).unlink()  # pooch creates it with mode 0600; a new file follows the umask
        try:
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)(url, output_file, repository)
        except OSError as error:  # the base class of every exception of `requests`
            status_code = _get_status_code(error) or 0
            is_client_error = 400 <= status_code < 500 and status_code not in TRANSIENT_CLIENT_STATUS_CODES
            if is_client_error or isinstance(error.__context__, MaxRetryError):
                raise DownloadError(f"from {url} ({_format_cause(error)})") from error
            raise
        try:
            if validate:
                validate(Path(output_file))
        except Exception as error:
            raise ValueError(f"the response is not the expected file: {format_exception(error)}") from error

    repository = pooch.Pooch(
        path.parent, "", {path.name: sha256 and f"sha256:{sha256}"}, urls={path.name: url}, retry_if_failed=RETRY_COUNT
    )
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        repository.fetch(path.name, downloader=download)
    except (OSError, ValueError) as error:
        is_hash_mismatch = sha256 and not isinstance(error, OSError)
        cause = f"the response does not have the SHA-256 hash {sha256}" if is_hash_mismatch else _format_cause(error)
        raise DownloadError(f"from {url} ({cause})") from error
    finally:
        logger.setLevel(level)


def _get_status_code(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _format_cause(error: Exception) -> str:
    if status_code := _get_status_code(error):
        return f"HTTP {status_code}"
    if isinstance(error, OSError):
        return error.strerror or type(error).__name__
    return str(error)
