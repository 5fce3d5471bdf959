"""The rebuilt Adroit datasets against the published counts, the official door data and converted policies."""

import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_independent_of_blas_kernel

from sparsebench import DataError, data_info
from sparsebench.contract.data import Episode
from sparsebench.data.dapg_files import RestrictedUnpickler, fetch_dapg_file, load_expert
from sparsebench.data.gaussian_mlp import clone_demonstrations
from sparsebench.data.loading import DataRequest
from sparsebench.data.policy_file import load_policy_file
from sparsebench.data.rebuilt import generate_adroit_episodes
from sparsebench.tasks import get_task

POLICY_FILE = "dapg/policies/door-v0.pickle"


@pytest.fixture
def dapg_directory(public_data, monkeypatch):
    monkeypatch.setenv("SPARSEBENCH_DAPG_URL", str(public_data / "hand_dapg"))
    return public_data / "hand_dapg"


@pytest.mark.parametrize(
    ("skill", "step_count", "success_count", "mean_return"),
    [("door", 6729, 6, 796), ("hammer", 11310, 8, 6774), ("pen", 5000, 20, 7845), ("relocate", 9942, 25, 3685)],
)
def test_human_data_has_the_steps_and_successes_of_an_independent_replay(
    dapg_directory, skill, step_count, success_count, mean_return
):
    info = data_info(f"adroit/{skill}-human", source="rebuilt")
    assert (info.source, info.episodes, info.steps) == ("rebuilt", 25, step_count)
    assert info.successful_episodes == success_count
    assert info.mean_return == pytest.approx(mean_return, rel=0.01)


def test_door_human_returns_match_the_official_data(dapg_directory, door_human_directory):
    rebuilt, official = (
        DataRequest.of("adroit/door-human", source).load("dense") for source in ("rebuilt", "official")
    )
    assert rebuilt.returns.mean() == pytest.approx(official.returns.mean(), rel=0.01)
    np.testing.assert_allclose(rebuilt.actions, official.actions, atol=1e-6)
    np.testing.assert_array_equal(rebuilt.successful, official.successful)


@pytest.mark.parametrize("skill", ["door", "hammer", "pen", "relocate"])
def test_unpickled_expert_equals_the_converted_policy(dapg_directory, public_data, skill):
    task, expert = get_task(f"adroit/{skill}-expert"), load_expert(skill)
    noise = np.random.default_rng(0).standard_normal((50, task.observation_size))
    observations = expert.observation_mean + expert.observation_std * noise
    expected = load_policy_file(public_data / f"policies/{skill}-expert.npz", task, np.random.default_rng(1))
    actions = expert.make_policy(np.random.default_rng(1))(observations)
    np.testing.assert_allclose(actions.clip(-1, 1), expected(observations), atol=2e-4)


def test_half_of_the_cloned_steps_repeat_the_demonstrations(dapg_directory):
    episodes, _ = generate_adroit_episodes(get_task("adroit/pen-cloned"), episode_count=8)
    assert [len(episode) for episode in episodes] == [100] * 4 + [200] * 2
    demonstrations = DataRequest.of("adroit/pen-human", "rebuilt").read().episodes
    np.testing.assert_array_equal(episodes[5].observations, demonstrations[1].observations)


def test_cloning_follows_torch_autograd_and_fits_a_linear_policy():
    rng = np.random.default_rng(0)
    observations = rng.normal(3, 2, (4001, 3))
    actions = 0.05 * observations[:-1] @ rng.normal(size=(3, 2))
    policy = clone_demonstrations([Episode(observations, actions, np.zeros(4000))], rng)
    errors = policy.compute_activations(observations[:-1])[-1] - actions
    assert (errors.std(axis=0) < 0.15 * actions.std(axis=0)).all()

    parameters = [torch.tensor(array, requires_grad=True) for layer in policy.layers for array in layer]
    values = torch.tensor((observations[:9] - policy.observation_mean) / policy.observation_std)
    for index in 0, 2, 4:
        values = (values.tanh() if index else values) @ parameters[index] + parameters[index + 1]
    means = values * torch.tensor(policy.action_scale) + torch.tensor(policy.action_mean)
    expected = torch.autograd.grad((means - torch.tensor(actions[:9])).square().mean(), parameters)
    for actual, gradient in zip(policy.compute_gradients(observations[:9], actions[:9]), expected, strict=True):
        np.testing.assert_allclose(actual, gradient, rtol=1e-4, atol=1e-10)


def test_cloned_actions_are_the_same_under_two_blas_kernels():
    script = """
import hashlib, numpy as np
from sparsebench.contract.data import Episode
from sparsebench.data.gaussian_mlp import clone_demonstrations
rng = np.random.default_rng(0)
observations, actions = rng.normal(size=(3001, 39)), rng.uniform(-1, 1, (3000, 28))
policy = clone_demonstrations([Episode(observations, actions, np.zeros(3000))], rng)
for array in policy.compute_activations(observations)[-1], policy.make_policy(rng)(observations):
    print(hashlib.sha256(array).hexdigest())
"""
    assert_independent_of_blas_kernel(script)


def test_download_is_verified_and_cached(dapg_directory, mirror_server, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSEBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SPARSEBENCH_DAPG_URL", f"http://127.0.0.1:{mirror_server.server_port}")
    with pytest.raises(DataError, match=r"HTTP 404\); set SPARSEBENCH_DAPG_URL"):
        fetch_dapg_file(POLICY_FILE)
    (mirror_server.directory / POLICY_FILE).parent.mkdir(parents=True)
    shutil.copy(dapg_directory / POLICY_FILE, mirror_server.directory / POLICY_FILE)
    content = fetch_dapg_file(POLICY_FILE)
    (mirror_server.directory / POLICY_FILE).unlink()
    assert fetch_dapg_file(POLICY_FILE) == content == (dapg_directory / POLICY_FILE).read_bytes()


class FileCreator:
    def __reduce__(self):
        return open, ("created", "w")


def test_other_pickle_is_refused_by_its_hash_and_by_the_unpickler(monkeypatch, tmp_path):
    content = pickle.dumps(FileCreator())
    Path(POLICY_FILE).parent.mkdir(parents=True)
    Path(POLICY_FILE).write_bytes(content)
    monkeypatch.setenv("SPARSEBENCH_DAPG_URL", str(tmp_path))
    with pytest.raises(DataError, match="SHA-256 hash differs"):
        load_expert("door")
    with pytest.raises(pickle.UnpicklingError, match="open is not allowed"):
        RestrictedUnpickler(io.BytesIO(content)).load()
    assert not Path("created").exists()
    with pytest.raises(DataError, match=r"pen-v0\.pickle could not be read"):
        load_expert("pen")
