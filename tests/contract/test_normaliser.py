"""`Normaliser.of`."""

import numpy as np
import pytest
from helpers import load_arrays, make_flat_arrays

from sparsebench.contract.method import Normaliser


def test_constant_feature_is_ignored_and_others_are_standardised():
    arrays = make_flat_arrays()
    arrays["observations"][:, 0] = arrays["next_observations"][:, 0] = 0.3
    dataset = load_arrays(arrays)
    normalise = Normaliser.of(dataset)
    assert normalise.scale.dtype == np.float32
    assert normalise.scale[1] == dataset.observation_std[1] + 1e-3
    assert not normalise(dataset.observations)[:, 0].any()
    assert normalise(np.float32([500, 0]))[0] == pytest.approx(0, abs=1e-6)
