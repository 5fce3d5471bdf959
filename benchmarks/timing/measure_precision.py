"""The part `precision` of peers.py: scores after training in bfloat16 and in float32."""

from itertools import product
from pathlib import Path

import sparsebench
from sparsebench.report.decision_rule import DecisionRule, Samples
from sparsebench.report.formats.values import format_estimate
from sparsebench.report.normalisation import normalise_scores

WELCH = DecisionRule(allows_collapse=False)
METHOD_NAMES = ["preforl", "iql", "td3_bc"]
TASK_NAMES = ["mujoco/walker2d-medium", "adroit/door-expert", "maze2d/umaze"]
TRAIN_OPTIONS = {"seeds": range(100, 105), "updates": 15_000, "evaluations": 1}


def train_seeds(method_name: str, task_name: str, precision: str, results_directory: Path) -> list[float]:
    """Return the final score of each seed."""
    records = sparsebench.train(method_name, task_name, precision=precision, results=results_directory, **TRAIN_OPTIONS)
    return [record.score for record in records]


def measure_precision_effect(temporary_directory: Path) -> dict[str, object]:
    """Measure each seed's score. `lead` is the normalised bfloat16 mean minus the float32 mean, with a 95% interval."""
    results: dict[str, object] = {}
    bfloat16_samples = []
    float32_samples = []
    for method_name, task_name in product(METHOD_NAMES, TASK_NAMES):
        bfloat16_scores = train_seeds(method_name, task_name, "bfloat16", temporary_directory)
        float32_scores = train_seeds(method_name, task_name, "float32", temporary_directory)
        bfloat16_samples.append(normalise_scores(task_name, bfloat16_scores))
        float32_samples.append(normalise_scores(task_name, float32_scores))
        results[f"{method_name} {task_name}"] = {
            "bfloat16": [round(score, 2) for score in bfloat16_scores],
            "float32": [round(score, 2) for score in float32_scores],
            "lead": format_estimate(WELCH.compute_effect(Samples.of(bfloat16_samples[-1:], float32_samples[-1:]))),
        }
    results["lead over all"] = format_estimate(WELCH.compute_effect(Samples.of(bfloat16_samples, float32_samples)))
    return results
