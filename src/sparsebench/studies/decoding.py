"""Decodes a study file, and normalises the spelling of its keywords."""

import tomllib
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from sparsebench.contract.data import Reward, Source
from sparsebench.errors import SparsebenchError, validate_names
from sparsebench.studies.schema import Budget, Claim, StudyConfig

MAX_QUOTED_LENGTH = 60


def decode_study(path: Path) -> StudyConfig:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
        _normalise_relations(document.get("claims"))
        # Without `strict`, a quoted number is accepted where the schema requires a number.
        config = msgspec.convert(document, StudyConfig, strict=False)
    except UnicodeDecodeError as error:
        raise SparsebenchError("it is not UTF-8 text, which TOML requires; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        # The representation shows invisible characters, such as a no-break space.
        line = error.doc.split("\n")[error.lineno - 1]
        raise SparsebenchError(f"it is not valid TOML: {error}: {line[:MAX_QUOTED_LENGTH]!r}") from error
    except msgspec.ValidationError as error:
        raise SparsebenchError(str(error)) from error
    budgets = {name: _normalise_budget(budget) for name, budget in config.budgets.items()}
    return replace(config, title=unicodedata.normalize("NFC", config.title), budgets=budgets)


def resolve_claim_labels(claim: Claim, labels: Collection[str]) -> Claim:
    """Replace each method of `claim` with the one column label that it is another spelling of, if there is one."""

    def resolve_label(name: str) -> str:
        if name in labels:
            return name
        matches = [label for label in labels if _normalise_keyword(label) == _normalise_keyword(name)]
        return matches[0] if len(matches) == 1 else name

    return replace(claim, method=resolve_label(claim.method), against=list(map(resolve_label, claim.against)))


def _normalise_keyword(keyword: str) -> str:
    return unicodedata.normalize("NFKC", keyword).casefold().strip(" .")


def _normalise_relations(claims: Any) -> None:
    """`claims` is not validated yet, because the schema accepts only the normalised relations."""
    for claim in claims if isinstance(claims, list) else []:
        if isinstance(claim, dict) and isinstance(claim.get("relation"), str):
            claim["relation"] = _normalise_keyword(claim["relation"])


def _normalise_budget(budget: Budget) -> Budget:
    source, reward = _normalise_keyword(budget.source), _normalise_keyword(budget.reward)
    sources = {task: _normalise_keyword(task_source) for task, task_source in budget.sources.items()}
    validate_names("source", [source, *sources.values()], get_args(Source))
    validate_names("reward", [reward], get_args(Reward))
    return replace(budget, source=source, sources=sources, reward=reward)
