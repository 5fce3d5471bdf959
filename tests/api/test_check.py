"""`new` and `check`: every method passes, each check can fail, and errors give the author's line."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, run_cli

from sparsebench import SparsebenchError, check, list_methods, new_method
from sparsebench.api.check import REWARD_TASK, plan_check
from sparsebench.methods.loading import load_method_class
from sparsebench.training.checks import CheckFailed, MethodChecker

ACT = "return state.actor(state.normalise(observation))"
ZERO_GRAD = '        state["optimiser"].zero_grad()'
RANDOM = "__import__('random')"


def write_modified_template(old="", new="", library="jax"):
    """Write mine.py with one replacement. Return the line of that replacement."""
    source = new_method("mine", torch=library == "torch").read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new, 1))
    return source[: source.index(old)].count("\n") + 1


def test_new_method_runs_by_its_name_and_is_never_overwritten():
    assert run_cli("new", "my_idea").returncode == 0
    assert "class MyIdea(" in Path("my_idea.py").read_text()
    assert [result.passed for result in check("my_idea")] == [True] * 6
    with pytest.raises(SparsebenchError, match="already exists"):
        new_method("my_idea", torch=True)


@pytest.mark.parametrize(
    "method", [*list_methods(), *sorted((ROOT / "examples").glob("*.py"))], ids=lambda method: Path(method).stem
)
def test_every_method_passes_check(method):
    overrides = {"steps": 3000} if Path(method).stem.startswith("off_policy") else {}
    results = MethodChecker(
        plan_check(method, overrides), timeout_seconds=600
    ).run_checks()  # independent of machine load
    assert len(results) == 6
    assert not [result for result in results if not result.passed]


def test_cloning_fails_the_probe_that_needs_rewards():
    with pytest.raises(CheckFailed, match=r"^1?\d% on probe/point"):
        MethodChecker(plan_check("bc", {}, REWARD_TASK)).check_learning()


@pytest.mark.parametrize(
    ("name", "library", "old", "new", "message"),
    [
        (
            "repeatability",
            "jax",
            "data.sample(key,",
            f"data.sample(jax.random.key({RANDOM}.randrange(10**6)),",
            "the same seed gave another",
        ),
        (
            "repeatability",
            "torch",
            ZERO_GRAD,
            f"        loss = loss + {RANDOM}.random() * loss**2\n{ZERO_GRAD}",
            "the same seed gave another",
        ),
        (
            "resume",
            "torch",
            ZERO_GRAD,
            f"        loss = loss ** next(vars(self).setdefault('calls', iter(range(1, 99))))\n{ZERO_GRAD}",
            "differs after resuming",
        ),
        ("no_recompilation", "jax", "config.failure_weight)", f"{RANDOM}.random())", "differs each time"),
        ("finite_metrics", "jax", '{"actor_loss": loss}', '{"actor_loss": jnp.log(-loss)}', "actor_loss is not finite"),
        ("action_bounds", "jax", ACT, f"{ACT} + 0.001 * observation", "must stay within"),
        ("learning", "jax", "return loss, {", "return -loss, {", "it should reach 50%"),
    ],
)
def test_each_check_detects_its_fault(name, library, old, new, message):
    write_modified_template(old, new, library)
    checker = MethodChecker(plan_check("mine.py", {"updates": 500}))
    with pytest.raises(CheckFailed, match=message):
        getattr(checker, f"check_{name}")()


@pytest.mark.parametrize(
    ("library", "old", "new", "message", "expected_line"),
    [
        ("jax", "batch.actions))", "batch.action))", "no attribute 'action'", None),
        ("jax", "return Transitions.of(dataset)", "return dataset", "as an abstract array", "def prepare"),
        ("jax", "@dataclass(frozen=True)\n", "", "needs @dataclass", "class Mine"),
        ("jax", 'return ("rewards",)', 'return ("reward",)', "unknown need 'reward'", "def needs"),
        (
            "jax",
            "state._replace(actor=actor), metrics",
            "state._replace(actor=actor)",
            "a dict of metrics",
            "def update",
        ),
        ("jax", "state._replace(actor=actor)", "state._replace(normalise=None)", "same structure", "def update"),
        ("jax", "state._replace(actor=actor)", "jax.tree.map(jnp.float16, state)", "into float16", "def update"),
        ("jax", ACT, f"{ACT}[0]", r"shape \(2,\)", "def act("),
        ("jax", "    def act(", "    def action(", "must define act", "class Mine"),
        ("torch", "    def act(", "    def action(", "must define act", "class Mine"),
        ("jax", "    def act(", "    act_with_carry = print\n    def act(", "and not both", "class Mine"),
        (
            "jax",
            "    def needs(",
            "    updates = 5\n    def needs(",
            "ignore the default that Mine gives updates",
            "class Mine",
        ),
        ("jax", "import jax\n", "import sys; sys.exit(3)\n", "SystemExit", None),
        ("torch", "loss.backward()", "loss.backwards()", "no attribute 'backwards'", None),
        ("torch", '"normalise": spec.normalise', '"normalise": print', "checkpoint cannot hold", "def init"),
    ],
)
def test_method_error_reports_source_line(library, old, new, message, expected_line):
    """An invalid result is reported at its function's `def`, and any other error at the modified line."""
    line = write_modified_template(old, new, library)
    if expected_line:
        line = Path("mine.py").read_text().partition(expected_line)[0].count("\n") + 1
    with pytest.raises(SparsebenchError, match=message) as raised:
        MethodChecker(plan_check("mine.py", {})).run_checks()
    assert re.search(rf"mine\.py, line {line}\b", str(raised.value))


def test_second_base_class_cannot_silently_lose_its_defaults():
    Path("mine.py").write_text("""from dataclasses import dataclass
from sparsebench.algorithms.failure_ppo import FailurePPO
from sparsebench.blocks.proximal import Proximal
@dataclass(frozen=True)
class MyPPO(Proximal):
    __module__ = "other"
    discount: float = 0.5
@dataclass(frozen=True)
class Mine(FailurePPO, MyPPO):
    pass
""")
    with pytest.raises(SparsebenchError, match="would ignore the default that MyPPO gives discount"):
        load_method_class("mine.py")
