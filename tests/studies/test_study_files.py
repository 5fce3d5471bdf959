"""Study files as editors save them and users type them."""

import unicodedata
from pathlib import Path

import pytest

from sparsebench import SparsebenchError
from sparsebench.studies.study import Study

STUDY = """title = "Comparaison générale"
methods = ["bc", "iql"]
tasks = ["probe/point"]

[[claims]]
text = "IQL matches {}"
method = "iql"
against = ["bc"]
relation = "matches"
margin = 2.5

[budgets.quick]
source = "bundled"
sources = { "probe/point" = "bundled" }
reward = "dense"
seeds = [0, 1]
episodes = 30
"""


def load_config(content, name="study.toml"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Study.load(name).config


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + STUDY.replace("\n", "\r\n"),
        STUDY.replace("\n", "\r").rstrip(),
        unicodedata.normalize("NFD", STUDY),
        STUDY.replace("30", '"30"').replace("2.5", '"2.5"').replace("[0, 1]", '["0", 1.0]'),
        STUDY.replace('"bundled"', '"Bundled"').replace('"dense"', '"dense."').replace('"matches"', '"MATCHES"'),
        STUDY.replace('"dense"', '"\N{FULLWIDTH LATIN SMALL LETTER D}ense "'),
        STUDY.replace('method = "iql"', 'method = "IQL"').replace('["bc"]', '["BC"]'),
    ],
)
def test_equivalent_text_gives_equal_config(text):
    assert load_config(text) == load_config(STUDY)


def test_suffix_is_case_insensitive():
    assert load_config(STUDY, "upper.TOML") == load_config(STUDY)


def test_dataset_path_keeps_its_code_points():
    path = "donne\N{COMBINING ACUTE ACCENT}es.npz"
    config = load_config(f'{STUDY}datasets."probe/point" = "{path}"')
    assert config.budgets["quick"].datasets == {"probe/point": path}


def test_claim_must_spell_one_of_two_similar_labels_exactly():
    text = STUDY.replace('"bc", "iql"]', '"bc", "iql", "IQL"]\nvariants.IQL = { method = "iql", expectile = 0.9 }')
    assert load_config(text.replace('\nmethod = "iql"', '\nmethod = "IQL"')).claims[0].method == "IQL"
    with pytest.raises(SparsebenchError, match="unknown method 'Iql'"):
        load_config(text.replace('\nmethod = "iql"', '\nmethod = "Iql"'))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (STUDY.encode("utf-16"), "not UTF-8"),
        (STUDY.encode("cp1252"), "not UTF-8"),
        (f"```toml\n{STUDY}```", "not valid TOML: .*line 1.*```toml"),
        (STUDY.replace("episodes ", "episodes\N{NO-BREAK SPACE}"), r"not valid TOML: .*line 17.*episodes\\xa0="),
        (STUDY + 'caveat = """open\n', "not valid TOML: .*end of document"),
        ("", "missing required field `title`"),
        (STUDY.replace("30", '"many"'), "Expected `int`, got `str` .*episodes"),
        (STUDY.replace("30", "30.5"), "Expected `int`, got `float` .*episodes"),
        (STUDY.replace("[[claims]]", "[claims]"), "Expected `array`, got `object` .*claims"),
        (STUDY.replace('source = "bundled"', 'source = "bundle"'), "unknown source 'bundle'; nearest: bundled"),
        (STUDY.replace('"bundled" }', '"oficial" }'), "unknown source 'oficial'; nearest: official"),
        (STUDY.replace('"dense"', '"shaped"'), "unknown reward 'shaped'"),
    ],
)
def test_invalid_file_is_rejected_with_cause(content, expected_message):
    with pytest.raises(SparsebenchError, match=f"study file study.toml: .*{expected_message}"):
        load_config(content)
