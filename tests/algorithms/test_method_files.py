"""The structure of the built-in method files, and the declaration and resolution of their settings."""

import ast
import fnmatch
import math
from dataclasses import dataclass, fields
from importlib import import_module

import pytest
from helpers import PROBE, ROOT, make_method

import sparsebench
from sparsebench import SparsebenchError
from sparsebench.blocks.proximal import Proximal
from sparsebench.blocks.trust_region import TrustRegion
from sparsebench.contract.method import Method
from sparsebench.contract.settings import Fraction, Weight, resolve_settings, setting
from sparsebench.methods.loading import load_method_class

METHODS = sparsebench.list_methods()
ON_POLICY_BASES = {
    "ppo": Proximal,
    "failure_ppo": Proximal,
    "trpo": TrustRegion,
    "failure_trpo": TrustRegion,
    "gail": TrustRegion,
    "pofd": TrustRegion,
}


def import_method_class(name):
    """Import a built-in method as a user's file does, without the loader."""
    module = import_module(f"sparsebench.algorithms.{name}")
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Method)]
    (method_class,) = [candidate for candidate in classes if candidate.__module__ == module.__name__]
    return method_class


def find_imported_packages(path):
    """Return the packages and modules directly under `sparsebench` that the file imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("sparsebench.")}


@pytest.mark.parametrize("name", METHODS)
def test_builtin_method_imports_no_other_method(name):
    packages = find_imported_packages(ROOT / "algorithms" / f"{name}.py")
    assert packages
    assert packages <= {"blocks", "contract", "errors", "files"}


@pytest.mark.parametrize("name", METHODS)
def test_builtin_method_uses_single_inheritance(name):
    ancestors = import_method_class(name).__mro__
    assert [ancestor for ancestor in ancestors if len(ancestor.__bases__) > 1] == []


@pytest.mark.parametrize(("name", "expected_base"), ON_POLICY_BASES.items())
def test_on_policy_method_derives_directly_from_its_policy_step(name, expected_base):
    assert import_method_class(name).__bases__ == (expected_base,)


@pytest.mark.parametrize("name", ON_POLICY_BASES)
def test_subclass_of_on_policy_method_keeps_overridden_defaults(name):
    builtin_class = import_method_class(name)

    @dataclass(frozen=True)
    class Child(builtin_class):
        discount: Fraction = setting(0.5, "discount factor")
        entropy_weight: Weight = setting(0.25, "entropy coefficient")

    @dataclass(frozen=True)
    class Grandchild(Child):
        trace_decay: Fraction = setting(0.75, "GAE parameter")

    for task in PROBE, "control/pendulum":  # the built-in methods have a task-specific discount on Pendulum
        expected = vars(resolve_settings(builtin_class, name, task, {})) | {"discount": 0.5, "entropy_weight": 0.25}
        assert vars(resolve_settings(Child, name, task, {})) == expected
        assert vars(resolve_settings(Grandchild, name, task, {})) == expected | {"trace_decay": 0.75}


@pytest.mark.parametrize(
    ("name", "baseline", "entropy_weight"),
    [("failure_ppo", "ppo", 0.001), ("failure_trpo", "trpo", 0.001), ("gail", "trpo", 0), ("pofd", "trpo", 0.001)],
)
@pytest.mark.parametrize("task", [PROBE, "control/pendulum"])
def test_discriminator_method_inherits_baseline_defaults(name, baseline, entropy_weight, task):
    expected = vars(make_method(baseline, task)) | {"entropy_weight": entropy_weight}
    assert expected.items() <= vars(make_method(name, task)).items()


@pytest.mark.parametrize(
    ("name", "other_name"), [("failure_ppo", "failure_trpo"), ("gail", "pofd"), ("gail", "failure_ppo")]
)
def test_compared_methods_declare_equal_shared_settings(name, other_name):
    """Each file declares its own settings, and the comparisons between these methods require them to agree."""
    method_class = import_method_class(name)
    declarations, other_declarations = (
        {field.name: (field.default, field.metadata["search"]) for field in fields(candidate)}
        for candidate in (method_class, import_method_class(other_name))
    )
    own_settings = method_class.__annotations__
    assert own_settings
    for setting_name in own_settings:
        assert declarations[setting_name] == other_declarations[setting_name], setting_name


@pytest.mark.parametrize("name", METHODS)
def test_declared_values_are_valid_and_task_patterns_match(name):
    for field in fields(load_method_class(name)):
        assert field.metadata["meaning"]
        defaults = [*field.metadata["tasks"].items(), *field.metadata["dense"].items()]
        assert all(fnmatch.filter(sparsebench.list_tasks(), pattern) for pattern, _ in defaults)
        for value in (field.default, *field.metadata["search"], *(value for _, value in defaults)):
            assert getattr(make_method(name, **{field.name: value}), field.name) == value


def test_default_depends_on_task():
    assert make_method("iql", "adroit/pen-human").expectile == 0.8
    assert make_method("iql", PROBE).expectile == 0.7


@pytest.mark.parametrize(
    ("name", "setting_name", "sparse_value", "published_value"),
    [("td3_bc", "value_weight", 0.1, 2.5), ("rebrac", "actor_penalty", 10, 0.05)],
)
def test_published_default_applies_only_with_the_dense_reward(name, setting_name, sparse_value, published_value):
    sparse, dense = (
        resolve_settings(load_method_class(name), name, "adroit/door-expert", {}, reward)
        for reward in ("sparse", "dense")
    )
    assert (getattr(sparse, setting_name), getattr(dense, setting_name)) == (sparse_value, published_value)


def test_every_tuned_densification_reward_is_positive_with_an_untrained_discriminator():
    ranges = {field.name: field.metadata["search"] for field in fields(load_method_class("failure_ppo"))}
    assert min(ranges["bonus_weight"]) / 2 + max(ranges["discriminator_weight"]) * math.log(0.5) > 0


def test_overrides_are_parsed_from_strings():
    method = make_method(
        "iql", "adroit/pen-human", expectile=".9", hidden="(8, 4)", normalise_rewards="True", updates="1e3"
    )
    assert (method.expectile, method.hidden, method.normalise_rewards, method.updates) == (0.9, (8, 4), True, 1000)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bias", 0),
        ("bias", "1.5"),
        ("noise", "inf"),
        ("noise", "nan"),
        ("ratio", 1.5),
        ("hidden", "8,-1"),
        ("updates", 0),
    ],
)
def test_invalid_setting_is_rejected(name, value):
    with pytest.raises(SparsebenchError, match=f"setting {name} cannot be"):
        make_method("preforl", **{name: value})
