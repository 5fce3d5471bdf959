"""Private states of NumPy's and Python's global random generators, for environments that draw from them."""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# Source code that may draw from a global generator. A false match only makes an environment slower.
GLOBAL_RANDOM_PATTERN = re.compile(
    rb"\bimport\b.*\brandom\b|\bfrom +(numpy\.)?random\b|\.rvs\("
    rb"|\b(np|numpy)\.random\b(?!\.(default_rng|Generator|RandomState|SeedSequence)\b)"
)


class GlobalRandomState:
    """One state for `np.random` and one for `random`, both derived from `seed`."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._bit_generator = np.random.MT19937(seed)
        self._python_state = random.Random(seed).getstate()

    @property
    def is_used(self) -> bool:
        """Whether code has drawn from, or seeded, either generator."""
        initial = GlobalRandomState(self._seed)
        actual, expected = self._bit_generator.state["state"], initial._bit_generator.state["state"]
        is_numpy_unused = actual["pos"] == expected["pos"] and np.array_equal(actual["key"], expected["key"])
        return not is_numpy_unused or self._python_state != initial._python_state

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the global generators continue from this state, and afterwards restore the caller's."""
        bit_generator, python_state = np.random.get_bit_generator(), random.getstate()
        numpy_state: Any = np.random.get_state(legacy=False)
        np.random.set_bit_generator(self._bit_generator)
        random.setstate(self._python_state)
        try:
            yield
        finally:
            self._python_state = random.getstate()
            random.setstate(python_state)
            np.random.set_bit_generator(bit_generator)
            if numpy_state["has_gauss"]:  # `set_bit_generator` discards the cached normal sample
                np.random.set_state(numpy_state)
