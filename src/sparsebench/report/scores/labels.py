"""Classifies the labels of a scores file as seeds, summaries, or names of methods and tasks."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache

COLUMNS = ("method", "task", "seed", "score")

SEED_WORD = r"(?:seed|run|trial|rep|repeat|repetition|replicate)"
SCORE_WORD = r"(?:score|return|reward)"
SEED_PATTERN = re.compile(
    rf"(?:{SCORE_WORD}[ _(-]*)?(?:(?:{SEED_WORD}|s|#)[\W_]*)?"
    rf"(?P<number>-?\d{{1,40}}(?:[.,]\d{{0,40}})?(?:e[-+]\d\d?)?)(?:[ _-]*{SCORE_WORD}|\))?"
)
# Column labels that `SEED_PATTERN` rejects, but that may hold one seed's scores.
IRREGULAR_SEED_PATTERN = re.compile(
    rf"(?:^|[\W_]){SEED_WORD}(?:[\W_]*\d|[\W_]+[a-z]$)"  # seed 2 (repeated), seed_a
    rf"|^\d+(?:st|nd|rd|th)?[ _]{SEED_WORD}\b|^\d[\d.,]*\*?$"  # 2nd run, 2.1, 2*
    r"|^(?:nan|inf|n/a|none|#.+!)$"
)
TOTAL_WORDS = {"total", "totals", "subtotal"}
# These make a label ambiguous as its first or last word.
STATISTIC_WORDS = TOTAL_WORDS | {"mean", "average", "avg", "median", "iqm", "overall", "std", "stdev", "stddev"}
SUMMARY_WORDS = STATISTIC_WORDS | {
    *("all", "aggregate", "aggregated", "averaged", "averages", "means", "summary"),
    *("deviation", "iqr", "stderr", "variance"),
}
# These are statistics, and also plausible names of a method or task.
AMBIGUOUS_WORDS = {
    *("best", "count", "max", "maximum", "min", "minimum", "n", "range", "sum", "worst"),
    *("ci", "dev", "err", "error", "gap", "optimality", "rank", "sd", "se", "sem", "var"),
    *("\N{GREEK SMALL LETTER MU}", "\N{GREEK SMALL LETTER SIGMA}", "\N{LATIN SMALL LETTER O WITH STROKE}"),
}
COUNTED_WORD = r"(?:seed|run|task|method|env|environment|game|dataset)s?"
# The words that may accompany a statistic, as in "Mean normalised score over 5 seeds" and "95% CI".
QUALIFIER_PATTERN = re.compile(
    rf"(?<!\d)\d+ ?%|\bn ?= ?\d+|\b(?:(?:\d+ ?)?{COUNTED_WORD}|{SCORE_WORD}s?|normali[sz]ed|success|rate|final"
    r"|across|and|grand|interquartile|of|over|per|standard|the)\b"
)


class LabelType(Enum):
    NAME = auto()  # hopper-medium
    SUMMARY = auto()  # Mean ± std
    AMBIGUOUS = auto()  # MAX
    COMPOUND = auto()  # locomotion total, Mean Teacher


def _fold_case(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def _split_words(label: str) -> list[str]:
    """Return the lower-case words of `label`, without those that match `QUALIFIER_PATTERN`."""
    spaced_label = _fold_case(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label))
    return re.findall(r"\w+", QUALIFIER_PATTERN.sub(" ", spaced_label))


@lru_cache(maxsize=1024)
def classify_label(label: str) -> LabelType:
    if not (words := _split_words(label)):
        return LabelType.NAME
    if all(word in SUMMARY_WORDS or word in AMBIGUOUS_WORDS for word in words):
        return LabelType.AMBIGUOUS if SUMMARY_WORDS.isdisjoint(words) else LabelType.SUMMARY
    return LabelType.NAME if STATISTIC_WORDS.isdisjoint([words[0], words[-1]]) else LabelType.COMPOUND


def is_total(label: str) -> bool:
    """Whether `label` ends like a pivot table's totals: "IQL Total", "Grand Total"."""
    return not TOTAL_WORDS.isdisjoint(_split_words(label)[-1:])


def is_seed_summary(label: str) -> bool:
    """Whether `label`, in the position of a seed, is a statistic over seeds. Quartiles are labelled "25%" or "Q1"."""
    is_percentile = bool(re.fullmatch(r"\d+ ?%|[qQ](?:[13]|25|75)", label))
    return is_percentile or classify_label(label) in (LabelType.SUMMARY, LabelType.AMBIGUOUS)


def parse_seed(label: str) -> str | None:
    """Return the number in a label such as "1", "01", "1.0", "seed 1" or "run_1", or None for any other label."""
    if not (match := SEED_PATTERN.fullmatch(_fold_case(label))):
        return None
    number = Decimal(match["number"].replace(",", "."))
    return str(int(number)) if number == int(number) else None


def has_seed_word(label: str) -> bool:
    return bool(re.search(SEED_WORD, _fold_case(label)))


def resembles_seed(label: str, seeds: Collection[int]) -> bool:
    """Whether the column `label` may hold a seed's scores: by its form, or by a number that continues `seeds`."""
    text = _fold_case(label)
    if is_seed_summary(label) or text == "unnamed: 0":  # pandas' label of an index that was saved and read again
        return False
    match = re.search(r"(?<!\d)\d{1,40}$", text)
    number = int(match[0]) if match else None
    continues_seeds = number is not None and number not in seeds and (number - 1 in seeds or number + 1 in seeds)
    return continues_seeds or bool(IRREGULAR_SEED_PATTERN.search(text))


def normalise_name(name: str) -> str:
    """Return the key that all spellings of `name` share. Signs and the separators within numbers are significant."""
    key = "".join(character for character in _fold_case(name) if unicodedata.category(character) != "Cf")
    key = re.sub(r"\*\*|</?[bi]>|&nbsp;", "", key)  # markup from a copied table
    key = re.sub("[\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}]", "-", key).rstrip(".")
    key = re.sub(r"(?<=[ _])-(?=\d)", "\N{MINUS SIGN}", key)
    key = re.sub(r"(?<=\d)[ _./-]+(?=\d)", ":", key)
    return re.sub(r" |(?<=[\w ])[_./-]+(?=[\w \N{MINUS SIGN}])", "", key)
