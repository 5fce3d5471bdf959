"""Score against tuning budget: Unifloral's protocol (Jackson et al., 2025), with the corrections in docs/tuning.md."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.report.model import Estimate, TuningComparison
from sparsebench.report.normalisation import get_reference_scores
from sparsebench.storage.sweeps import Sweep
from sparsebench.studies.schema import format_settings

ARM_COUNT = 8
PULL_COUNT = 200
EXPLORATION_COEFFICIENT = 2
BANDIT_COUNT = 1000
RESAMPLE_COUNT = 200
BANDITS_PER_RESAMPLE = 50
CHECKSUM_PREFIX_LENGTH = 6


def simulate_ucb_selection(scores: Array, arms: Array, rng: np.random.Generator) -> Array:
    """Return the true value of the arm with the highest sample mean after each pull, with shape (bandits, pulls).

    Args:
        scores: shape (policies, episodes), scaled so that the task's reference score is 1.
        arms: shape (bandits, arms). Each row holds one bandit's policy indices in a random order, which breaks ties.
        rng: samples the episode of each pull.
    """
    bandit_count, arm_count = arms.shape
    bandit_indices = np.arange(bandit_count)
    true_values = scores.mean(axis=1)[arms]
    pull_counts = np.zeros(arms.shape)
    score_sums = np.zeros(arms.shape)
    sample_means = np.full(arms.shape, -np.inf)
    selected_values = np.empty((PULL_COUNT, bandit_count))
    for pull in range(PULL_COUNT):
        if pull < arm_count:
            pulled_arms = np.full(bandit_count, pull)
        else:
            exploration_bonus = np.sqrt(EXPLORATION_COEFFICIENT * np.log(pull + 1) / pull_counts)
            pulled_arms = np.argmax(sample_means + exploration_bonus, axis=1)
        index = bandit_indices, pulled_arms
        pull_counts[index] += 1
        score_sums[index] += scores[arms[index], rng.integers(scores.shape[1], size=bandit_count)]
        sample_means[index] = score_sums[index] / pull_counts[index]
        selected_values[pull] = true_values[bandit_indices, sample_means.argmax(axis=1)]
    return selected_values.T


def compute_budget_curve(scores: Array) -> list[Estimate]:
    """Return the expected score after each pull. The interval resamples the policies, which a new sweep changes."""
    rng = np.random.default_rng(0)
    policy_count = len(scores)

    def compute_mean_curves(policy_pools: Array, bandits_per_pool: int) -> Array:
        arms = rng.permuted(np.repeat(policy_pools, bandits_per_pool, axis=0), axis=1)[:, :ARM_COUNT]
        selected_values = simulate_ucb_selection(scores, arms, rng)
        return selected_values.reshape(len(policy_pools), bandits_per_pool, PULL_COUNT).mean(axis=1)

    (values,) = compute_mean_curves(np.arange(policy_count)[None], BANDIT_COUNT)
    if policy_count < 2:
        return [Estimate(float(value)) for value in values]
    resampled_pools = rng.integers(policy_count, size=(RESAMPLE_COUNT, policy_count))
    lows, highs = np.percentile(compute_mean_curves(resampled_pools, BANDITS_PER_RESAMPLE), [2.5, 97.5], axis=0)
    return [Estimate(*map(float, fields)) for fields in zip(values, lows, highs, strict=True)]


def _compute_sweep_curve(sweep: Sweep) -> list[Estimate]:
    """Return the budget curve in the task's unit. A failed trial gets the lowest score in every episode."""
    low, high = get_reference_scores(sweep.task)
    lowest_score = min([low, *(score for trial in sweep.trials for score in trial.scores)])
    scores = np.array([trial.scores or [lowest_score] * sweep.episodes for trial in sweep.trials])
    return [
        Estimate(*(round(low + (high - low) * value, 9) for value in estimate if value is not None))
        for estimate in compute_budget_curve((scores - low) / (high - low))
    ]


def _label_sweeps(sweeps: list[Sweep]) -> dict[str, Sweep]:
    """Key each sweep by its method, followed by its fixed settings and primes where needed for uniqueness."""
    sweep_counts = Counter(sweep.method for sweep in sweeps)
    sweeps_by_label: dict[str, Sweep] = {}
    for sweep in sweeps:
        label = sweep.method if sweep_counts[sweep.method] == 1 else f"{sweep.method} {format_settings(sweep.fixed)}"
        while label in sweeps_by_label:
            label += "'"
        sweeps_by_label[label] = sweep
    return sweeps_by_label


def compare_sweeps(sweeps: Iterable[Sweep]) -> list[TuningComparison]:
    """Return one comparison per task, dataset and reward."""
    groups: dict[tuple[str, str, str, str], list[Sweep]] = defaultdict(list)
    for sweep in sweeps:
        checksum = (sweep.checksum or "")[:CHECKSUM_PREFIX_LENGTH]
        groups[sweep.task, sweep.data_source, checksum, sweep.reward].append(sweep)
    comparisons = []
    for (task, source, checksum, reward), group in sorted(groups.items()):
        sweeps_by_label = _label_sweeps(group)
        dataset = f"{source} {checksum}".strip()
        comparison = TuningComparison(
            name="-".join(filter(None, ["tuning", task.replace("/", "-"), checksum, reward])),
            task=task,
            description=f"Data: {dataset}. Reward: {reward}.",
            sweeps=sweeps_by_label,
            curves={label: _compute_sweep_curve(sweep) for label, sweep in sweeps_by_label.items()},
        )
        comparisons.append(comparison)
    return comparisons
