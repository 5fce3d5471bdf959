"""The numerical settings of `train --debug`: no compilation, and an exception at the first NaN."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax


@contextmanager
def debug_numerics(library: str) -> Iterator[None]:
    with ExitStack() as stack:
        if library == "torch":
            import torch

            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.set_detect_anomaly(True))  # covers the backward pass
            stack.enter_context(_make_torch_nan_detector())
        else:
            stack.enter_context(jax.disable_jit())
            stack.enter_context(jax.debug_nans(True))
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield


def _make_torch_nan_detector() -> Any:
    import torch

    def has_nan(values: Any) -> bool:
        return any(torch.is_tensor(leaf) and bool(leaf.isnan().any()) for leaf in jax.tree.leaves(values))

    class NanDetector(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # Uninitialised memory, from `torch.empty` and until a layer fills it, may contain NaN.
            is_exempt = "empty" in function.__name__ or has_nan((args, kwargs))
            result = function(*args, **(kwargs or {}))
            if not is_exempt and has_nan(result):
                raise FloatingPointError(f"invalid value (nan) encountered in {function.__name__}")
            return result

    return NanDetector()
