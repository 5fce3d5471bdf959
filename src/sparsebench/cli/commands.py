"""What each command prints. The functions of the Python API do the work."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from typing import Any

import sparsebench
from sparsebench.errors import SparsebenchError

TRAIN_JSON_KEYS = "method task seed status score returns successes data_source train_seconds notes error checkpoint"
EXECUTION_OPTIONS = ("out", "workers", "slurm", "force", "debug")  # they do not affect a dry run


class PartialFailure(SparsebenchError):
    """Some of the command's work failed, and the rest was done."""


def _raise_if_problems(problems: list[str]) -> None:
    if len(problems) > 1:
        raise PartialFailure(f"{problems[0]} (and {len(problems) - 1} more)")
    if problems:
        raise PartialFailure(problems[0])


def _omit_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def run_list(category: str, as_json: bool, method: str | None = None) -> None:
    if (category == "settings") != (method is not None):
        raise SparsebenchError("`list settings` takes a method, and the other lists do not")
    if method is not None:
        _print_settings(method, as_json)
        return
    if category == "studies":
        from sparsebench.studies.study import list_studies

        names = list_studies()
    else:
        names = sparsebench.list_methods() if category == "methods" else sparsebench.list_tasks()
    print(json.dumps(names) if as_json else "\n".join(names))


def _print_settings(method: str, as_json: bool) -> None:
    from sparsebench.methods.loading import load_method_class

    with redirect_stdout(sys.stderr):  # a method file may print
        setting_fields = fields(load_method_class(method))
    if as_json:
        print(json.dumps([field.name for field in setting_fields]))
        return
    for field in setting_fields:
        print(f"{field.name} = {field.default}\n    {field.metadata.get('meaning', '')}".rstrip())
        for pattern, value in field.metadata.get("tasks", {}).items():
            print(f"    {value} on {pattern}")
        for pattern, value in field.metadata.get("dense", {}).items():
            print(f"    {value} on {pattern} with --reward dense")
        if values := field.metadata.get("search"):
            print(f"    tuned over {', '.join(map(str, values))}")


def _print_dry_run(command: str, as_json: bool, options: dict[str, Any]) -> None:
    from sparsebench.api.dry_run import plan_train, plan_tune
    from sparsebench.cli.dry_run import print_plan, print_plan_json

    plan = plan_train if command == "train" else plan_tune
    with redirect_stdout(sys.stderr):
        groups = plan(**_omit_options(options, "results", *EXECUTION_OPTIONS))
    (print_plan_json if as_json else print_plan)(groups)


def run_train(as_json: bool, dry_run: bool = False, **options: Any) -> None:
    from sparsebench.execution.local import prestart_worker

    if dry_run:
        _print_dry_run("train", as_json, options)
        return
    with redirect_stdout(sys.stderr), prestart_worker():
        records = sparsebench.train(**options)
    if as_json:
        for record in records:
            print(json.dumps({key: getattr(record, key) for key in TRAIN_JSON_KEYS.split()}))
    else:
        from sparsebench.report.formats.values import STILL_IMPROVING_NOTE, format_cell
        from sparsebench.report.model import TableCell

        record = records[0]
        cell = TableCell.from_records(record.task, record.method, records, len(records))
        source = record.data_source if record.data else "no"
        print(f"{record.method} on {record.task} ({source} data): {format_cell(cell, 2)} ({record.metric})")
        for note in record.notes:
            print(note)
        if cell.is_still_improving:
            print(STILL_IMPROVING_NOTE)
    _raise_if_problems([f"seed {record.seed} failed: {record.error}" for record in records if record.status != "ok"])


def _print_data_info(info: Any, as_json: bool) -> None:
    import msgspec

    values = msgspec.to_builtins(info)
    if as_json:
        print(json.dumps(values))
        return
    for name, value in values.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={item}" for key, item in value.items() if key != "name")
        if value != "":
            print(f"{name:<20} {value:.2f}" if isinstance(value, float) else f"{name:<20} {value}")


def run_data_info(as_json: bool, **options: Any) -> None:
    _print_data_info(sparsebench.data_info(**options), as_json)


def run_data_collect(as_json: bool, **options: Any) -> None:
    with redirect_stdout(sys.stderr):
        info = sparsebench.collect(**options)
    _print_data_info(info, as_json)


def run_reproduce(as_json: bool, dry_run: bool = False, **options: Any) -> None:
    from sparsebench.execution.local import prestart_worker

    if dry_run:
        from sparsebench.api.dry_run import plan_reproduce
        from sparsebench.cli.dry_run import print_plan

        print_plan(plan_reproduce(**_omit_options(options, *EXECUTION_OPTIONS)))
        return
    with prestart_worker():
        reproduction = sparsebench.reproduce(**options)
    from sparsebench.report.formats.terminal import print_report

    if reproduction.committed:
        print_report(reproduction.committed)
    print_report(reproduction.own)
    _raise_if_problems(reproduction.problems)


def run_report(as_json: bool, **options: Any) -> None:
    from sparsebench.report.formats.export import build_export_rows
    from sparsebench.report.formats.terminal import print_report

    report = sparsebench.make_report(**options)
    if not as_json:
        print_report(report)
        return
    rows = build_export_rows(report)
    print(json.dumps(rows | {"cells": [cell for cell in rows["cells"] if cell["seeds"]]}))


def run_verify(as_json: bool, **options: Any) -> None:
    with redirect_stdout(sys.stderr):
        verification = sparsebench.verify(**options)
    if as_json:
        print(json.dumps(asdict(verification)))
    else:
        for run in verification.runs:
            scores = ["none" if score is None else f"{score:.2f}" for score in (run.stored_score, run.retrained_score)]
            print(f"{run.outcome:<19}{run.path}: stored {scores[0]}, retrained {scores[1]}; {run.detail}")
        if verification.sample_seed is not None:
            print(f"To repeat this sample, pass --seed {verification.sample_seed}.")
    _raise_if_problems([f"{run.path} is different" for run in verification.runs if run.outcome == "different"])


def run_new(as_json: bool, **options: Any) -> None:
    path = sparsebench.new_method(**options)
    print(f"wrote {path}; next: sparsebench check {shlex.quote(str(path))}")


def run_check(as_json: bool, **options: Any) -> None:
    from sparsebench.execution.local import prestart_worker

    with prestart_worker():
        results = sparsebench.check(**options)
    if as_json:
        print(json.dumps([result._asdict() for result in results]))
    else:
        for result in results:
            print(f"{'ok' if result.passed else 'FAILED':<7}{result.check:<18}{result.detail}")
    _raise_if_problems([f"{result.check}: {result.detail}" for result in results if not result.passed])


def run_tune(as_json: bool, dry_run: bool = False, **options: Any) -> None:
    from sparsebench.execution.local import prestart_worker

    if dry_run:
        _print_dry_run("tune", as_json, options)
        return
    with redirect_stdout(sys.stderr), prestart_worker():
        sweep = sparsebench.tune(**options)
    if as_json:
        import msgspec

        print(json.dumps(msgspec.to_builtins(sweep) | {"best": sweep.best.settings if sweep.best else None}))
    else:
        from sparsebench.report.formats.terminal import print_sweep

        print_sweep(sweep)
    trials = enumerate(sweep.trials, start=1)
    _raise_if_problems([f"trial {number} failed: {trial.error}" for number, trial in trials if trial.error])


def run_evaluate(as_json: bool, **options: Any) -> None:
    from sparsebench.execution.local import prestart_worker

    with redirect_stdout(sys.stderr), prestart_worker():
        result = sparsebench.evaluate(**options)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(f"{result.method} on {result.task}, {len(result.returns)} episodes: {result.score:.2f} ({result.metric})")
