"""The command line's arguments. Their names are those of the Python functions behind them."""

import argparse
from typing import Any, NoReturn

from sparsebench.errors import SparsebenchError


class Parser(argparse.ArgumentParser):
    """Omits the arguments that were not given, so that each default is stated once, in the Python function."""

    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise SparsebenchError(f"{message} (see `{self.prog} --help`)")


class KeyValueAction(argparse.Action):
    """Collects NAME=VALUE arguments in a dictionary."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        assignments = vars(namespace).setdefault(self.dest, {})
        for assignment in values:
            name, equals, value = assignment.partition("=")
            if not equals:
                raise SparsebenchError(f"{option} takes NAME=VALUE, not {assignment!r}")
            assignments[name.strip().replace("-", "_")] = value.strip()


def _add_command(commands: Any, name: str, summary: str) -> Parser:
    parser: Parser = commands.add_parser(name.split("_")[-1], help=summary, description=summary)
    parser.set_defaults(command=name)
    return parser


def _add_task_argument(parser: Parser) -> None:
    parser.add_argument("task", metavar="TASK", help="a name from `sparsebench list tasks`, or STUDY.toml:NAME")


def _add_data_options(parser: Parser) -> None:
    parser.add_argument("--source", metavar="official|rebuilt|bundled", help="default: bundled where the task has it")
    parser.add_argument("--dataset", metavar="ID|PATH", help="your own data: a Minari id or directory, HDF5 or npz")


def _add_execution_options(parser: Parser) -> None:
    parser.add_argument("--results", metavar="DIR", help="for records and checkpoints (default: runs)")
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one per core)")
    parser.add_argument(
        "--precision",
        metavar="float32|tensorfloat32|bfloat16",
        help="of matrix products (default: the budget's, else the fastest on this CPU)",
    )


def _add_dry_run_option(parser: Parser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="list the runs with their estimated cost")


def _add_batch_options(parser: Parser) -> None:
    _add_dry_run_option(parser)
    help_text = "run as a job array, with these long options of sbatch"
    parser.add_argument("--slurm", nargs="*", action=KeyValueAction, metavar="OPTION=VALUE", help=help_text)


def _add_method_argument(parser: Parser) -> None:
    parser.add_argument("method", metavar="METHOD|FILE.py", help="a name from `sparsebench list methods`, or a file")


def _add_setting_options(parser: Parser) -> None:
    parser.add_argument("--updates", type=int, metavar="N", help="an offline method's gradient updates")
    parser.add_argument("--steps", type=int, metavar="N", help="an on- or off-policy method's environment steps")
    help_text = "see `sparsebench list settings METHOD`"
    parser.add_argument(
        "--set", dest="settings", nargs="+", action=KeyValueAction, metavar="NAME=VALUE", help=help_text
    )


def _add_training_arguments(parser: Parser) -> None:
    _add_method_argument(parser)
    _add_task_argument(parser)
    _add_setting_options(parser)
    _add_data_options(parser)
    parser.add_argument("--reward", metavar="sparse|dense", help="what the method learns from (default: sparse)")
    _add_execution_options(parser)
    _add_json_option(parser)


def _add_extra_method_option(parser: Parser) -> None:
    parser.add_argument(
        "--add", nargs="+", action="extend", metavar="METHOD|FILE.py", help="more columns, beside the committed runs"
    )


def _add_authoring_commands(commands: Any) -> None:
    new = _add_command(commands, "new", "Write a working method to start from.")
    new.add_argument("name", metavar="NAME", help="it becomes NAME.py, and may start with a directory")
    new.add_argument("--on-policy", action="store_true", help="learns from its latest rollout (default: offline)")
    new.add_argument("--off-policy", action="store_true", help="learns from a replay buffer")
    new.add_argument("--torch", action="store_true", help="default: JAX")

    check = _add_command(commands, "check", "Test a method on a probe task.")
    _add_method_argument(check)
    _add_setting_options(check)
    _add_json_option(check)

    tune = _add_command(
        commands, "tune", "Train settings sampled from a method's ranges, apart from the reported runs."
    )
    _add_training_arguments(tune)
    tune.add_argument("--trials", type=int, metavar="N", help="default: 20")
    tune.add_argument("--episodes", type=int, metavar="N", help="per trial (default: 100)")
    _add_batch_options(tune)

    evaluate = _add_command(commands, "evaluate", "Score a trained policy again, and record a video.")
    evaluate.add_argument("run", metavar="RUN", help="the path of a record or a checkpoint")
    evaluate.add_argument("--video", metavar="FILE", help="record the first episode, as .mp4 or .gif")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="default: the run's")
    evaluate.add_argument("--seed", type=int, metavar="N", help="of the episodes (default: the run's)")
    evaluate.add_argument("--method", metavar="FILE.py", help="if the method is not built in")
    evaluate.add_argument("--task", metavar="STUDY.toml:NAME", help="for a study's custom task")
    _add_json_option(evaluate)


def _add_verify_command(commands: Any) -> None:
    verify = _add_command(commands, "verify", "Train stored runs again, and compare their scores.")
    verify.add_argument("records", nargs="*", metavar="RECORD", help="default: a sample of the committed standard runs")
    verify.add_argument("--count", type=int, metavar="N", help="runs in the sample (default: 10 core-minutes of them)")
    verify.add_argument("--seed", type=int, metavar="N", help="of the sample (default: random)")
    verify.add_argument("--method", metavar="FILE.py", help="for records of a method that is not built in")
    verify.add_argument("--dataset", metavar="ID|PATH", help="for records of a custom dataset")
    verify.add_argument("--workers", type=int, metavar="N", help="processes (default: one per core)")
    _add_json_option(verify)


def _add_json_option(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def build_parser() -> Parser:
    parser = Parser(prog="sparsebench", description="A benchmark for reinforcement learning from sparse rewards.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    list_parser = _add_command(commands, "list", "List the methods, tasks or studies, or a method's settings.")
    list_parser.add_argument("category", choices=["methods", "tasks", "studies", "settings"])
    list_parser.add_argument("method", nargs="?", metavar="METHOD", help="whose settings to list")
    _add_json_option(list_parser)

    train = _add_command(commands, "train", "Train a method on a task and score its final checkpoint.")
    _add_training_arguments(train)
    train.add_argument("--seeds", type=int, nargs="+", action="extend", metavar="N", help="default: 0")
    train.add_argument("--episodes", type=int, metavar="N", help="episodes in the final evaluation (default: 50)")
    train.add_argument("--evaluations", type=int, metavar="N", help="points on the learning curve (default: 4)")
    train.add_argument("--force", action="store_true", help="train again, and replace the finished runs")
    help_text = "run in this process without compilation, so that pdb works and a NaN raises; stores nothing"
    train.add_argument("--debug", action="store_true", help=help_text)
    _add_dry_run_option(train)

    data = _add_command(commands, "data", "Inspect or collect datasets.").add_subparsers(
        required=True, metavar="COMMAND"
    )
    info = _add_command(data, "data_info", "Check a dataset and summarise it under a task's rules.")
    _add_task_argument(info)
    _add_data_options(info)
    _add_json_option(info)

    collect = _add_command(data, "data_collect", "Roll out policies and write a Minari dataset.")
    _add_task_argument(collect)
    collect.add_argument(
        "--policy",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="a policy file or a run's checkpoint; several share the episodes",
    )
    collect.add_argument("--method", metavar="FILE.py", help="for the checkpoint of a method that is not built in")
    collect.add_argument("--episodes", type=int, required=True, metavar="N", help="episodes to roll out, in all")
    collect.add_argument("--out", required=True, metavar="DIR", help="a new directory; then a valid --dataset")
    collect.add_argument(
        "--demonstrations",
        metavar="ID|PATH",
        help="D4RL's cloned recipe: repeat these to half of the steps, and clone them unless --policy is given "
        "(default for a -cloned task without --policy: its official human data)",
    )
    collect.add_argument("--deterministic", action="store_true", help="disable the policy's action noise")
    collect.add_argument("--seed", type=int, metavar="N", help="default: 0")
    _add_json_option(collect)

    out_help = "for the report (default: report, in the results directory)"
    reproduce = _add_command(
        commands, "reproduce", "Train what the studies lack, then report them beside the committed results."
    )
    reproduce.add_argument("studies", nargs="*", metavar="STUDY", help="names or TOML files (default: all)")
    reproduce.add_argument("--budget", metavar="quick|standard|paper", help="default: quick")
    reproduce.add_argument("--tasks", nargs="+", action="extend", metavar="TASK", help="train only these rows")
    reproduce.add_argument("--methods", nargs="+", action="extend", metavar="METHOD", help="train only these columns")
    _add_extra_method_option(reproduce)
    reproduce.add_argument("--out", metavar="DIR", help=out_help)
    _add_execution_options(reproduce)
    _add_batch_options(reproduce)

    report = _add_command(commands, "report", "Turn records into tables, statistics and verdicts.")
    report.add_argument(
        "studies", nargs="*", metavar="STUDY", help="names or TOML files (default: all, and other runs)"
    )
    report.add_argument("--results", metavar="DIR", help="default: runs if it has records, else the committed results")
    report.add_argument("--scores", metavar="FILE", help="results from another codebase, as CSV or xlsx")
    report.add_argument(
        "--optimum", type=float, metavar="X", help="of --scores (default: 1 if all are within 2, else 100)"
    )
    report.add_argument("--out", metavar="DIR", help=out_help)
    _add_extra_method_option(report)
    _add_json_option(report)
    _add_verify_command(commands)
    _add_authoring_commands(commands)
    return parser
