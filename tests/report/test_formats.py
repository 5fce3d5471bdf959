"""The HTML in a browser, the LaTeX in a compiler, and the escaping of special characters in every format."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import write_runs
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright

from sparsebench import make_report
from sparsebench.cli.main import main

SPECIAL_NAMES = ["a_b & <c>", "=1+1", "[bold]x[/] $\\y{$ 5%", "_*p|q*, #~^", "<script>alert(1)</script>", "方法 é"]
WALKER = "mujoco/walker2d-medium"


def find_executable(*names):
    """Return the path of the first installed program of `names`, or skip the test."""
    for name in names:
        if path := shutil.which(name):
            return path
    pytest.skip(f"needs {names[0]}")


@pytest.fixture
def page():
    path = find_executable("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page(offline=True)
        page.requests = []
        page.on("request", lambda request: page.requests.append(request.url))
        yield page


@pytest.fixture(scope="module")
def special_character_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("special_character_report")
    with (directory / "scores.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [
            (name, task, seed, len(name) + seed)
            for name in SPECIAL_NAMES
            for task in SPECIAL_NAMES[1:4]
            for seed in range(3)
        ]
        csv.writer(file).writerows([("method", "task", "seed", "score"), *rows])
    return make_report(scores=directory / "scores.csv", out=directory).output_directory


@pytest.fixture
def report_directory():
    write_runs("preforl", WALKER, [49, 50, 51], curve=[0.1, 0.4, 0.8, 1])
    write_runs("bc", WALKER, [9, 10, 11])
    return make_report(results="runs").output_directory.resolve()


def test_standalone_html_links_verdicts_to_tables_and_cell_details(page, report_directory):
    standalone_path = Path(shutil.copy(report_directory / "report.html", "standalone.html")).resolve()
    page.goto(standalone_path.as_uri())
    expect(page.locator("#verdicts tr").nth(2)).to_be_in_viewport()
    claim = page.locator("#verdicts tr", has_text="PREFORL beats bc on Sparse-MuJoCo")
    expect(claim).to_contain_text("inconclusive+40.0 [")
    claim.get_by_role("link").click()
    table = page.locator("#table-mujoco-standard")
    panel = page.locator("aside:visible")
    expect(table.locator("h2")).to_be_in_viewport()
    expect(panel).to_have_count(0)

    table.get_by_role("link", name="50.0 ± 1.0").click()
    expect(panel.locator(".seeds td")).to_have_text(["49.0", "50.0", "51.0"])
    expect(panel.locator("polyline")).to_have_count(3)
    expect(panel.locator(".changed")).to_have_text("updates=15000")
    expect(panel.locator("pre")).to_contain_text(f"sparsebench train preforl {WALKER} --seeds 0 1 2")
    panel.get_by_role("link", name="Close").click()
    table.get_by_role("link", name="missing").first.click()
    expect(panel.locator("pre")).to_contain_text("sparsebench reproduce mujoco --budget standard --tasks")

    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert [url for url in page.requests if not url.startswith("data:")] == [standalone_path.as_uri()]


def test_special_characters_are_escaped_in_html_and_markdown(page, special_character_report):
    page.goto((special_character_report / "report.html").as_uri())
    assert page.locator("table.scores thead th").all_text_contents() == ["task", *sorted(SPECIAL_NAMES)]
    assert page.locator("script").count() == 0
    page.set_content(MarkdownIt().enable("table").render((special_character_report / "report.md").read_text("utf-8")))
    assert page.locator("table").first.locator("th").all_text_contents() == ["task", *sorted(SPECIAL_NAMES)]
    assert page.locator("script").count() == 0


def test_special_characters_are_literal_in_csv_and_terminal(special_character_report, capsys):
    for name in ("cells.csv", "aggregates.csv"):
        with (special_character_report / name).open(encoding="utf-8", newline="") as file:
            assert {row["method"] for row in csv.DictReader(file)} == {"'=1+1", *SPECIAL_NAMES} - {"=1+1"}
    assert main(["report", "--scores", str(special_character_report / "scores.csv")]) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in SPECIAL_NAMES)


def compile_latex(directory):
    command = [find_executable("pdflatex"), "-halt-on-error", "-no-shell-escape", "report.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert result.returncode == 0, result.stdout[-1000:]
    return subprocess.check_output(
        [find_executable("pdftotext"), "-layout", directory / "report.pdf", "-"], encoding="utf-8"
    )


def test_latex_compiles_and_escapes_special_characters(report_directory, special_character_report):
    assert "PREFORL beats bc on Sparse-MuJoCo" in compile_latex(report_directory)
    text = compile_latex(special_character_report)
    assert all(name in text for name in [*SPECIAL_NAMES[:-1], "[U+65B9][U+6CD5] é"])


def test_latex_table_has_a_label_printed_names_a_bold_best_and_no_command(skip_figures):
    write_runs("td3_bc", WALKER, [49, 50, 51])
    write_runs("bc", WALKER, [9, 10, 11])
    text = (make_report(["mujoco"]).output_directory / "tables/mujoco-standard.tex").read_text()
    assert text.count(r"\textbf") == text.count(r"\textbf{50.0 $\pm$ 1.0}") == 1
    assert r"\label{tab:mujoco-standard}" in text
    assert "{TD3+BC}" in text
    assert "sparsebench reproduce" not in text
