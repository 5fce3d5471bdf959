"""Importing scores from CSV files and workbooks: each gives the right values, or an error that names the cause."""

import csv
import io
import itertools
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from sparsebench import SparsebenchError, make_report
from sparsebench.report.scores import read_scores_table

VALID_CSV = "method,task,seed,score\nA,x,0,1.5\nA,x,1,-20\nÄ b,x,0,3000\n"
LONG_CSV = "method,task,seed,score\nA,x,0,1\nA,x,1,2\nA,y,0,3\nA,y,1,4\nB,x,0,5\nB,x,1,6\nB,y,0,7\nB,y,1,8\n"
WIDE_CSV = "method,task,seed0,seed1\nA,x,1,2\nA,y,3,4\nB,x,5,6\nB,y,7,8\n"
WIDE_ROWS = [["method", "task", 0, 1], ["A", "x", 1, 2], ["A", "y", 3, 4], ["B", "x", 5, 6], ["B", "y", 7, 8]]
EXPECTED_SCORES = {(task, method): {"0": first, "1": second} for method, task, first, second in WIDE_ROWS[1:]}


def read_scores(path):
    return {cell_key: cell.scores for cell_key, cell in read_scores_table(Path(path)).cells.items() if cell.scores}


def read_notes(path):
    return read_scores_table(Path(path)).notes[1:]


def import_scores(text):
    Path("scores.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_scores("scores.csv")


def append_column(text, label, value="9"):
    header, *lines = text.splitlines()
    return "\n".join([f"{header},{label}", *(f"{line},{value}" for line in lines)])


def write_workbook(rows_by_sheet, edit=lambda workbook: None):
    with xlsxwriter.Workbook("scores.xlsx") as workbook:
        for name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        edit(workbook)
    return "scores.xlsx"


def replace_in_workbook(member_name, pattern, replacement):
    with zipfile.ZipFile("scores.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member_name], count = re.subn(pattern, replacement, members[member_name])
    assert count == 1
    with zipfile.ZipFile("scores.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r").rstrip(),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", ", "),
        VALID_CSV.replace("\n", ",,\n"),
        VALID_CSV.replace("1.5", '"1,5"').replace("-20", "\N{MINUS SIGN}2e1"),
        VALID_CSV.replace("3000", '"3,000"').replace("Ä", "A\N{COMBINING DIAERESIS}"),
        VALID_CSV.replace(",", ";").replace(".", ",").replace("3000", "3.000,0"),
        VALID_CSV.replace(",", ";").replace(".", ",").replace("3000", "3\N{NO-BREAK SPACE}000"),
        VALID_CSV.replace("1.5", "1.500").replace("-20", "20-"),
        f"```csv\n{VALID_CSV}```\n",
        VALID_CSV.replace("score\n", "score\n,,-,(points)\n"),
        "sep=;\n" + VALID_CSV.replace(",", ";").replace(".", ","),
        "My results, final;;;\n;;;\n Method ;TASK;Seed;Score\n\nA;x;0;1,5\n;;;\nA;x;1,0;-20\nÄ b ;x;00;3000\n\n",
        '"Final, ""best"" results"\n' + VALID_CSV,
        ",score,seed,note,task,method\n0,3000,0,,x,Ä b\n1,-20,1,hm,x,A\n2,1.5,0,,x,A\n",
    ],
)
def test_csv_dialects_give_equal_scores(text):
    assert import_scores(text) == {("x", "A"): {"0": 1.5, "1": -20}, ("x", "Ä b"): {"0": 3000}}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (VALID_CSV + "\nA,x,1.0,7\n", "line 6: it repeats the method, task and seed of line 3"),
        *(
            (VALID_CSV.replace("-20", invalid_score), "line 3: score .* is not a number")
            for invalid_score in ("n/a", "nan", "inf", "1e999", "5%", "1_0")
        ),
        (VALID_CSV.replace("-20", ""), "line 3: score is empty"),
        (VALID_CSV.replace("score", "score,note").replace("1.5", '1.5,"open'), "line 2: a quotation mark"),
        (VALID_CSV.replace("1.5", "1,5"), "line 2: it has more fields"),
        (VALID_CSV.replace("3000", '"3,25"'), "line 4 has a decimal comma and line 2 a point"),
        (VALID_CSV.replace("3000", '"3,000"').replace("1.5", "1"), "line 4: .* or a thousands separator"),
        (VALID_CSV.replace(",", ";").replace("1.5", "1.500"), "line 2: .* or a thousands separator"),
        (VALID_CSV.replace("A,x,1", "a,x,1"), "line 3: method 'a' is spelled 'A' on line 2"),
        (VALID_CSV.replace("A,x,1", "\x1b[2J,x,1"), "line 3: method must be .* printable"),
        (VALID_CSV.replace("seed", "run"), "no row is a header .*; line 1 lacks seed"),
        (VALID_CSV.replace("score", "score,Score"), "score appears twice"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        ("", "no row is a header"),
        ("method,task,seed,score\n", "0 scores"),
        pytest.param(
            VALID_CSV + "".join(f"A,y,{seed},1\n" for seed in range(20_000)), "limits are 1 and 20000", id="large"
        ),
    ],
)
def test_invalid_file_is_rejected_with_cause(text, expected_message):
    with pytest.raises(SparsebenchError, match=expected_message):
        import_scores(text)


@pytest.mark.parametrize(("factor", "optimum", "expected_gap"), [(1, None, 0.4), (100, None, 40), (100, 50, 15)])
def test_imported_scores_are_not_normalised(factor, optimum, expected_gap):
    import_scores(f"method,task,seed,score\nA,control/hopper,0,{0.2 * factor}\nA,y,0,{1.2 * factor}\n")
    estimates = make_report(scores="scores.csv", optimum=optimum).tables[0].summary.aggregates["A"]
    assert (estimates["mean"].value, estimates["optimality_gap"].value) == pytest.approx((0.7 * factor, expected_gap))


@pytest.mark.parametrize(
    "style", ["seed{}", "Seed {}", "run_{}", "{}", "{}.0", "{:e}", "trial-{}", "seed={:02}", "#{}", "score_{}", "s{}"]
)
def test_seed_columns_load(style):
    assert import_scores(WIDE_CSV.replace("seed0,seed1", f"{style.format(0)},{style.format(1)}")) == EXPECTED_SCORES
    assert read_notes("scores.csv") == [f"Seed columns: {style.format(0)}; {style.format(1)}."]


def test_blank_cells_in_seed_columns_are_missing_seeds():
    scores = import_scores("method,task,seed0,run 1,seed_2\nA,x,0,,2\nA,y,,1\nB,x,,,\nB,y,3,4,5\n")
    assert scores == {("x", "A"): {"0": 0, "2": 2}, ("y", "A"): {"1": 1}, ("y", "B"): {"0": 3, "1": 4, "2": 5}}
    table = read_scores_table(Path("scores.csv"))
    assert (table.cells["x", "B"].status, table.cells["x", "A"].notes) == ("missing", ["only 2 of 3 seeds"])
    assert "Ignored rows without scores: line 4." in table.notes


@pytest.mark.parametrize(
    "text",
    [
        "method,task,0,1\nA,x,1,2\n,y,3,4\nB,x,5,6\n,y,7,8\n",
        "method,task,0,1\nA,,,\n,x,1,2\n,y,3,4\nB,,,\n,x,5,6\n,y,7,8\nSource: Table 1\n",
        "task,method,0,1\nx,A,1,2\n,B,5,6\ny,A,3,4\n,B,7,8\nMean,A,2,3\n,B,6,7\n",
        "method,task,seed,score\nA,x,0,1\n,,1,2\n,,mean,1.5\n,y,0,3\n,,1,4\nB,x,0,5\n,,1,6\n,y,0,7\n,,1,8\n",
        "method,task,Seed,\n,,0,1\n" + WIDE_CSV.partition("\n")[2],
        "Method,A,Task,x,Seeds,2\n" + WIDE_CSV,
        WIDE_CSV.replace("B,x", "method,task,seed0,seed1\nB,x"),
    ],
)
def test_blank_repeated_names_and_irregular_headers_load(text):
    assert import_scores(text) == EXPECTED_SCORES


SUMMARY_LABELS = [
    *("mean", "Average", "AVG.", "std", "Std. dev.", "StdDev", "standard deviation", "median", "Total", "IQM"),
    *("all", "All tasks", "mean ± std", "mean_score", "Mean (5 seeds)", "**Overall**", "Grand Total"),
]


@pytest.mark.parametrize("label", SUMMARY_LABELS)
@pytest.mark.parametrize(
    "template",
    [
        LONG_CSV + "A,x,{},1.5 ± 0.7",
        LONG_CSV + "A,{0},0,2\nA,{0},1,3",
        LONG_CSV + "A,{},,2.5",
        LONG_CSV + "{},,4,36",
        WIDE_CSV + "A,{},2,3",
        WIDE_CSV + "{},,4,5",
        WIDE_CSV + ",,{},4.5",
    ],
)
def test_summary_rows_are_ignored_and_noted(template, label):
    assert import_scores(template.format(label)) == EXPECTED_SCORES
    assert f"Ignored summary rows: {label}." in read_notes("scores.csv")


@pytest.mark.parametrize("label", [*SUMMARY_LABELS, "max", "n", "25%", "Q1", "95% CI", "seeds", "score", "Unnamed: 0"])
def test_summary_columns_are_ignored_and_noted(label):
    assert import_scores(append_column(WIDE_CSV, label)) == EXPECTED_SCORES
    assert f"Ignored columns: {label}." in read_notes("scores.csv")


def test_pivot_table_subtotals_are_ignored():
    text = "method,task,0,1,Grand Total\nA,x,1,2,3\n,y,3,4,7\nA Total,,4,6,10\nB,x,5,6,11\n,y,7,8,15\n"
    assert import_scores(text + "B Total,,12,14,26\nGrand Total,,16,20,36\n") == EXPECTED_SCORES


@pytest.mark.parametrize(
    "names",
    [
        ("Mean Teacher", "max-ent", "BC (all data)", "10%", "n=5", "SAC-N", "meanfield"),
        ("lr=0.1", "lr=01", "β=1.5", "β=15", "bias -1", "bias 1", "bias=-1", "bias=1"),
        ("CQL", "CQL+", "CQL*", "IQL+aug", "IQL-aug", "方法", "方式"),
    ],
)
def test_similar_method_names_stay_distinct(names):
    scores = import_scores("method,task,seed0\n" + "".join(f"{name},all-terrain,1\n" for name in names))
    assert set(scores) == {("all-terrain", name) for name in names}


def test_seeds_may_be_run_ids():
    assert import_scores("method,task,seed,score\nA,x,3f9a,1\nA,x,brisk-river-7,2\nA,x,mean,1.5\n") == {
        ("x", "A"): {"3f9a": 1, "brisk-river-7": 2}
    }


@pytest.mark.parametrize("spelling", ["dog_run", "Dog Run", "DogRun", "dog\N{EN DASH}run", "dog/run", "**dog-run**"])
def test_two_spellings_of_a_task_are_rejected(spelling):
    with pytest.raises(SparsebenchError, match=re.escape(f"line 3: task {spelling!r} is spelled 'dog-run' on line 2")):
        import_scores(f"method,task,seed0\nA,dog-run,1\nB,{spelling},2\n")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (WIDE_CSV + "A,locomotion total,4,6", "line 6: 'locomotion total' may be a summary or a task"),
        (WIDE_CSV + "A,max,3,4", "'max' may be a summary or a task"),
        (WIDE_CSV + "Mean,x,3,4", "'Mean' may be a summary or a method"),
        (WIDE_CSV + "MAX,x,3,4", "'MAX' may be a summary or a method"),
        (WIDE_CSV + "Average (Gym),,3,4", r"'Average \(Gym\)' may be a summary or a method"),
        (LONG_CSV + "A,x,Mittelwert,1.5", "line 10: 'Mittelwert' may be a summary or a seed"),
        ("method,task,seed,score\nA,x,a,1\nA,x,mean of top 3,1\n", "'mean of top 3' may be a summary or a seed"),
        (LONG_CSV + "C,x,mean,9", "line 10: method 'C' on task 'x' has the summary 'mean' but no seed"),
        ("method,task,seed0\nA,all,1\n", "0 scores.* Ignored summary rows: all"),
        (LONG_CSV + "A,x,,1.5", "line 10: seed is empty"),
        (LONG_CSV + ",,4,36", "line 10: method is empty, but line 3 repeats"),
        (WIDE_CSV + ",z,4,5", "line 6: method is empty, but line 3 repeats"),
        (WIDE_CSV + ",,4,5", "line 6: it repeats the method, task and seed of line 5"),
        (WIDE_CSV.replace("A,x", ",x"), "line 2: method is empty"),
        (WIDE_CSV.replace("3,4", "3 ± 1,4"), "line 3: score '3 ± 1' is not a number; it may be a summary"),
        (WIDE_CSV.replace("3,4", "NaN,4"), "line 3: score 'NaN' is not a number"),
        (WIDE_CSV.replace("3,4", "3,5,"), "line 3: it has more fields"),
        (WIDE_CSV.replace("seed1", "run 0"), "the column of seed 0 appears twice"),
        (WIDE_CSV.replace("seed0", ""), "line 2: column 3 has no header"),
        (WIDE_CSV.replace("seed0,seed1", "1000,2000"), "the column '1000' may or may not be a seed"),
        *(
            (append_column(WIDE_CSV, label), f"the column '{label}' may or may not be a seed")
            for label in ("2024", "seed_a", "seed1 repeated", "sed2", "seed1.1", "nan")
        ),
        (WIDE_CSV + "method,task,seed2,seed3\nA,x,1,2", "line 6: this header differs from the one on line 1"),
        (WIDE_CSV.replace("method", "algorithm"), "line 1: the header lacks method"),
        ("method,task,seed,100,200\nA,x,0,1,2\n", "line 1: the header lacks score"),
        ("method,task,mean,std\nA,x,1,2\n", "no row is a header .*; line 1 lacks seed and score"),
    ],
)
def test_ambiguous_table_is_rejected_with_cause(text, expected_message):
    with pytest.raises(SparsebenchError, match=expected_message):
        import_scores(text)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame,
        lambda frame: frame.set_index(["method", "task", "seed"]),
        lambda frame: frame.set_index(["method", "task", "seed"]).unstack(),
        lambda frame: frame.pivot(index=["task", "method"], columns="seed", values="score"),
        lambda frame: frame.pivot_table(index=["method", "task"], columns="seed", values="score", margins=True),
    ],
)
def test_pandas_exports_load(transform, suffix):
    frame = transform(pd.read_csv(io.StringIO(LONG_CSV)))
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(f"scores{suffix}")
    assert read_scores(f"scores{suffix}") == EXPECTED_SCORES


def test_workbook_sheets_are_combined():
    long_rows = [["Task", "Method", "Seed", "Score"], ["y", "B", "0", " 7 "], ["y", "B", 1.0, "8,0"]]
    rows_by_sheet = {
        "Notes": [["Method", "see the paper"], ["Task", 2]],
        "First": [["Final results"], [], *([None, *row] for row in WIDE_ROWS[:4])],
        "Second": long_rows,
        "Means": [["method", "task", "score"], ["A", "x", 1.5]],
        "Old": WIDE_ROWS,
        "Empty": [],
    }
    path = write_workbook(rows_by_sheet, lambda workbook: workbook.get_worksheet_by_name("Old").hide())
    assert read_scores(path) == EXPECTED_SCORES
    assert read_notes(path)[1:] == [
        "Ignored sheets without a header of seeds: Notes; Means.",
        "Ignored hidden sheets: Old.",
    ]


@pytest.mark.parametrize(("index", "expected_note"), [(0, "Methods from sheet names: A; B."), (1, "Tasks from")])
def test_sheet_names_replace_a_missing_column(index, expected_note):
    header, *rows = WIDE_ROWS
    rows_by_sheet = {row[index]: [header[:index] + header[index + 1 :]] for row in rows}
    for row in rows:
        rows_by_sheet[row[index]].append(row[:index] + row[index + 1 :])
    path = write_workbook(rows_by_sheet)
    assert read_scores(path) == EXPECTED_SCORES
    assert read_notes(path)[1].startswith(expected_note)


def test_numeric_cells_have_no_decimal_separator():
    path = write_workbook({"Scores": [WIDE_ROWS[0], ["A", 7, 1.234, "2,5"]]})
    assert read_scores(Path(path).rename("SCORES.XLSX")) == {("7", "A"): {"0": 1.234, "1": 2.5}}


def test_formulas_give_their_cached_values():
    def write_formulas(workbook):
        sheet = workbook.worksheets()[0]
        sheet.write_formula("C2", "=1-1", value=0)
        sheet.write_formula("D2", "=1+1", value=2)
        sheet.write_formula("E2", '=""', value="blank")

    path = write_workbook({"Scores": [["method", "task", 0, 1, 2], ["A", "x"]]}, write_formulas)
    replace_in_workbook("xl/workbook.xml", b' fullCalcOnLoad="1"', b"")  # as a spreadsheet program saves it
    replace_in_workbook("xl/worksheets/sheet1.xml", b"blank", b"")
    assert read_scores(path) == {("x", "A"): {"0": 0, "1": 2}}


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_uncalculated_formula_is_rejected_unless_it_is_a_summary(engine):
    frame = pd.DataFrame(WIDE_ROWS[1:], columns=WIDE_ROWS[0]).assign(mean="=AVERAGE(C2:D2)")
    frame.to_excel("scores.xlsx", index=False, engine=engine)
    assert read_scores("scores.xlsx") == EXPECTED_SCORES
    frame.rename(columns={"mean": 2}).to_excel("scores.xlsx", index=False, engine=engine)
    with pytest.raises(SparsebenchError, match="row 2: the formula in E2 has no calculated value"):
        read_scores("scores.xlsx")


@pytest.mark.parametrize(
    ("coordinate", "value", "expected_message"),
    [
        ("A3", "#REF!", "row 3: A3 has the error value #REF!"),
        ("D1", "=C1+1", "row 1: the formula in D1 has no calculated value"),
        ("C2", pd.Timestamp("2026-05-01").date(), "row 2: score '2026-05-01.*' is not a number"),
        ("C2", True, "row 2: score 'True' is not a number"),
        ("C2", "1,234", "row 2: .* a decimal or a thousands separator"),
        ("F2", 1.5, "row 2: column 6 has no header"),
    ],
)
def test_invalid_workbook_cell_is_rejected_with_cause(coordinate, value, expected_message):
    workbook = openpyxl.load_workbook(write_workbook({"Scores": WIDE_ROWS}))
    workbook.active[coordinate] = value
    workbook.save("scores.xlsx")
    with pytest.raises(SparsebenchError, match=f"sheet 'Scores', {expected_message}"):
        read_scores("scores.xlsx")


@pytest.mark.parametrize(
    ("rows_by_sheet", "expected_message"),
    [
        ({"a": WIDE_ROWS, "b": WIDE_ROWS}, "sheet 'b', row 2: it repeats .* of sheet 'a', row 2"),
        ({"a": WIDE_ROWS, "b": [["task", 0, 1], ["z", 1, 2]]}, "sheet 'b', row 1: the header lacks method"),
        ({name: [["algorithm", "task", 0, 1], ["A", name, 1, 2]] for name in "ab"}, "the header lacks method"),
        ({"a": WIDE_ROWS, "b": [[f"{index:030000}"] for index in range(400)]}, "uncompressed size .* limit of 10 MB"),
        ({"a": [["method", "task", *range(201)], *(["A", task, *[1] * 201] for task in range(100))]}, "20100 scores"),
    ],
)
def test_invalid_workbook_is_rejected_with_cause(rows_by_sheet, expected_message):
    with pytest.raises(SparsebenchError, match=expected_message):
        read_scores(write_workbook(rows_by_sheet))


def test_workbook_cell_limit_counts_blank_cells():
    def write_last_column(workbook):
        workbook.worksheets()[0].write_column("XFD1", ["note"] * 400)

    with pytest.raises(SparsebenchError, match="the limit is 5000000 cells"):
        read_scores(write_workbook({"Scores": WIDE_ROWS}, write_last_column))


def test_declared_sheet_dimension_is_ignored():
    path = write_workbook({"Scores": WIDE_ROWS})
    replace_in_workbook("xl/worksheets/sheet1.xml", b"A1:D5", b"A1:C3")
    assert read_scores(path) == EXPECTED_SCORES


def test_damaged_workbook_is_rejected():
    path = Path(write_workbook({"Scores": WIDE_ROWS}))
    for content in path.read_bytes()[:2000], WIDE_CSV.encode(), b"":
        path.write_bytes(content)
        with pytest.raises(SparsebenchError, match="not an xlsx workbook"):
            read_scores(path)


def make_random_scores(rng):
    """Each cell has at least one seed."""
    methods = rng.sample(["IQL", "TD3+BC", "Mean Teacher", "lr=0.1", "Ä, b", "10%BC"], rng.randint(1, 4))
    tasks = rng.sample(["dog-run", "hopper medium-v2", "all-terrain", "任务", "7"], rng.randint(1, 4))
    seeds = rng.sample(["0", "1", "2", "3", "42", "1234"], rng.randint(2, 5))
    return {
        (task, method): {
            seed: round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 4), rng.randint(0, 4))
            for seed in seeds
            if seed == seeds[0] or rng.random() < 0.85
        }
        for task in tasks
        for method in methods
    }


def make_random_rows(rng, scores, is_ambiguous):
    """Return the rows of one sheet. With `is_ambiguous`, one summary has a label that could be a real name."""
    name_columns = rng.sample(["method", "task"], 2)
    seed_style = rng.choice(["{}", "seed{}", "Seed {}", "run_{}"])
    seed_summaries = rng.sample(SUMMARY_LABELS, rng.randint(0, 2))
    cells = {(task, method): dict(seed_scores) for (task, method), seed_scores in scores.items()}
    seeds = list(dict.fromkeys(seed for seed_scores in cells.values() for seed in seed_scores))
    task_summaries = rng.sample(SUMMARY_LABELS, rng.randint(0, 2))
    if is_ambiguous:
        rng.choice([task_summaries, seed_summaries]).append(rng.choice(["gym total", "best", "Average (top 3)"]))
    for _, method in scores:
        cells |= {(label, method): dict.fromkeys(seeds, 55.5) for label in task_summaries}
    is_wide = rng.random() < 0.5
    records = []
    for task, method in sorted(cells, key=lambda cell_key: cell_key[name_columns[0] == "method"]):
        values = {seed_style.format(seed): score for seed, score in cells[task, method].items()}
        values |= dict.fromkeys(seed_summaries, rng.choice([66.5, "66.5 ± 1.5"]))
        entries = [values] if is_wide else [{"seed": seed, "score": score} for seed, score in values.items()]
        records += [{"method": method, "task": task, "note": rng.choice([None, "ok"])} | entry for entry in entries]
    if rng.random() < 0.5:
        for above, below in reversed(list(itertools.pairwise(records))):
            for column in itertools.takewhile(lambda column: above[column] == below[column], name_columns):  # noqa: B023
                below[column] = None
    else:
        rng.shuffle(records)
    value_columns = [*map(seed_style.format, seeds), *seed_summaries] if is_wide else ["seed", "score"]
    columns = name_columns + rng.sample(value_columns, len(value_columns)) + ["note"] * rng.randint(0, 1)
    rows = [[record.get(column) for column in columns] for record in records]
    for _ in range(rng.randint(0, 2)):
        rows.insert(rng.randint(0, len(rows)), [])
    header = list(map(rng.choice([str, str.upper, " {} ".format]), columns))
    title_rows = rng.choice([[], [["Results by method, task and seed"], []], [["Task", "mixed"], ["Seeds", 5]]])
    offset = [None] * rng.randint(0, 1)
    return [offset + row for row in [*title_rows, header, *rows, *rng.choice([[], [["Source: Table 1"]]])]]


def write_random_file(rng, scores, is_ambiguous):
    decimal_separator = rng.choice(".,")

    def format_value(value):
        # Five decimals cannot be read as a group of thousands.
        return f"{value:.5f}".replace(".", decimal_separator) if isinstance(value, float) else value

    if rng.random() < 0.5:
        rows = make_random_rows(rng, scores, is_ambiguous)
        with Path("scores.csv").open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting)
            writer.writerows(map(format_value, row) for row in rows)
        return "scores.csv"
    scores_by_sheet = {}
    for cell_key, seed_scores in scores.items():
        scores_by_sheet.setdefault(f"Sheet{rng.randint(1, 2)}", {})[cell_key] = seed_scores
    rows_by_sheet = {
        name: [
            [format_value(value) if rng.random() < 0.2 else value for value in row]
            for row in make_random_rows(rng, sheet_scores, is_ambiguous)
        ]
        for name, sheet_scores in scores_by_sheet.items()
    }
    return write_workbook(rng.choice([{}, {"About": [["Exported from a notebook"]]}]) | rows_by_sheet)


@pytest.mark.parametrize("seed", range(8))
def test_random_tables_give_their_scores_or_an_ambiguity_error(seed):
    rng = random.Random(seed)
    for _ in range(50):
        scores, is_ambiguous = make_random_scores(rng), rng.random() < 0.2
        path = write_random_file(rng, scores, is_ambiguous)
        try:
            assert read_scores(path) == scores
        except SparsebenchError as error:
            assert is_ambiguous and re.search("may be a summary|may or may not be a seed", str(error))
