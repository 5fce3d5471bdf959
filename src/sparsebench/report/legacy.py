"""Recognises the files of a legacy report: one that was written before reports had a manifest.

There are no hashes to compare with, so each file must match the legacy format. The constants describe that format and
must not follow changes to `formats/`. Current reports have a `generator` tag, which `HTML_HEAD` does not match.
"""

import base64
import html
import re
from pathlib import Path
from typing import NamedTuple

HTML_HEAD = re.compile(
    r'\s*<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="viewport" [^\n]*\n'
    r'<link rel="icon" href="data:,">\n<title>sparsebench: (?P<title>[^\n]*)</title>\n'
)
HTML_SECTION = re.compile(r'<section id="(table-|(?=tuning-))([^"]*)">(.*?)</section>', re.DOTALL)
HTML_IMAGE = re.compile(r'<img alt="([^"]*)" src="data:image/png;base64,([^"]*)">')
CSV_HEADERS = {
    "aggregates.csv": "group,method,metric,value,low,high",
    "cells.csv": "group,task,method,status,mean,std,seeds,rising,metric,budget,episodes,source,checksum,command",
    "claims.csv": "claim,verdict,study,budget,basis,effect,low,high",
    "tuning.csv": "group,task,method,episodes,value,low,high",
}
LATEX_FLOAT = (
    r"\\begin\{table\}\[!ht\]\n\\centering\\small\n\\caption.*\n\\resizebox.*\n\\begin\{tabular\}.*\n"
    r"\\toprule\n.* \\\\\n\\midrule\n(?:.* \\\\\n)*\\bottomrule\n\\end\{tabular\}\}\n"
    r"\\par\\smallskip.*\n\\end\{table\}\n"
)
LATEX_TABLE = re.compile(f"(?:{LATEX_FLOAT})+")
LATEX_DOCUMENT = re.compile(
    r"\\documentclass\{article\}\n(?:\\usepackage.*\n){3}\\begin\{document\}\n"
    rf"(?:{LATEX_FLOAT}|\\clearpage\n)*\\end\{{document\}}\n"
)
FIGURE_SUFFIXES = {  # by caption
    "Aggregates with their intervals": "aggregates",
    "Performance profiles": "profiles",
    "Probability of improvement": "improvement",
    "Sample efficiency": "curves",
    "Score against tuning budget": "budget",
}


class LegacyFiles(NamedTuple):
    current_paths: set[str]  # the files of the report that report.html describes
    # Legacy reports did not remove outdated tables and figures. These cannot be distinguished from a user's copies.
    leftover_paths: set[str]


def find_legacy_files(directory: Path) -> LegacyFiles:
    """Return relative paths. Both sets are empty unless `directory` holds a legacy report.html."""
    page = _read_text(directory / "report.html")
    head = HTML_HEAD.match(page)
    if head is None:
        return LegacyFiles(set(), set())
    paths = {"report.html"}
    if _read_text(directory / "report.md").startswith(f"# {html.unescape(head['title'])}\n\n## "):
        paths.add("report.md")
    paths |= {name for name, header in CSV_HEADERS.items() if _is_legacy_csv(directory / name, header)}

    table_paths = set()
    images = {}
    for table_prefix, escaped_name, body in HTML_SECTION.findall(page):
        name = html.unescape(escaped_name)
        if table_prefix:
            table_paths.add(f"tables/{name}.tex")
        for caption, image in HTML_IMAGE.findall(body):
            images[f"figures/{name}-{FIGURE_SUFFIXES.get(caption)}"] = image

    tables = {f"tables/{path.name}": _read_text(path) for path in directory.glob("tables/*.tex")}
    tables = {path: text for path, text in tables.items() if LATEX_TABLE.fullmatch(text)}
    paths |= _find_unedited_latex(directory, {path: tables[path] for path in table_paths & tables.keys()})
    leftover_paths = tables.keys() - table_paths

    for file in directory.glob("figures/*"):
        path = f"figures/{file.name}"
        embedded_image = images.get(f"figures/{file.stem}")
        section_name, _, suffix = file.stem.rpartition("-")
        if suffix not in FIGURE_SUFFIXES.values() or not _is_figure(file):
            continue
        if embedded_image is None:
            if f"tables/{section_name}.tex" in tables or section_name.startswith("tuning-"):
                leftover_paths.add(path)
        elif file.suffix == ".pdf" or base64.b64encode(file.read_bytes()).decode() == embedded_image:
            paths.add(path)
    return LegacyFiles(paths, leftover_paths)


def _read_text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def _is_legacy_csv(path: Path, header: str) -> bool:
    """A file without rows has no header either."""
    return path.is_file() and (path.stat().st_size == 0 or _read_text(path).startswith(f"{header}\n"))


def _is_figure(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    if path.suffix == ".pdf":
        return content.startswith(b"%PDF") and b"/Producer (Matplotlib pdf backend" in content
    return path.suffix == ".png" and content.startswith(b"\x89PNG")


def _find_unedited_latex(directory: Path, tables: dict[str, str]) -> set[str]:
    """report.tex contains each table file verbatim. Where they differ, either may be the edited one."""
    document = _read_text(directory / "report.tex")
    if not LATEX_DOCUMENT.fullmatch(document):
        return set(tables)
    paths = {path for path, text in tables.items() if text in document}
    return paths | {"report.tex"} if len(paths) == len(tables) else paths
