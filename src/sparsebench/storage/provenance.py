"""The software and hardware behind a record."""

import json
import platform
import re
import shutil
import subprocess
from functools import cache
from importlib.metadata import distribution, version
from pathlib import Path

from sparsebench.contract.data import Precision
from sparsebench.files import CHECKOUT_DIRECTORY

PACKAGES = "sparsebench jax jaxlib flax optax numpy faiss-cpu mujoco gymnasium gymnasium-robotics metaworld minari"


@cache
def get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES.split()}


def _run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=CHECKOUT_DIRECTORY, capture_output=True, text=True, check=False).stdout.strip()


@cache
def get_commit() -> str | None:
    """Return the checkout's commit, with `-dirty` if its code is edited, or the commit that pip installed from."""
    if CHECKOUT_DIRECTORY is None or not (CHECKOUT_DIRECTORY / ".git").exists() or not shutil.which("git"):
        direct_url = json.loads(distribution("sparsebench").read_text("direct_url.json") or "{}")
        return direct_url.get("vcs_info", {}).get("commit_id")
    if not (head := _run_git("rev-parse", "--verify", "--quiet", "HEAD")):
        return None
    return f"{head}-dirty" if _run_git("status", "--porcelain", "src", "algorithms") else head


@cache
def _read_cpuinfo(field: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(rf"{field}\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else ""


def get_processor_name() -> str:
    return f"{_read_cpuinfo('model name') or platform.processor()} ({platform.machine()})"


def has_only_avx2() -> bool:
    flags = _read_cpuinfo("flags").split()
    return "avx2" in flags and "avx512f" not in flags


def get_fastest_precision() -> Precision:
    """Return bfloat16 only where it was measured to be faster: on AMD processors with AVX-512 BF16."""
    has_fast_bfloat16 = _read_cpuinfo("vendor_id") == "AuthenticAMD" and "avx512_bf16" in _read_cpuinfo("flags")
    return "bfloat16" if has_fast_bfloat16 else "float32"
