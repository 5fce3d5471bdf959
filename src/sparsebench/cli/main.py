"""The entry point. Exit codes: 0 done, 1 some runs failed, 2 bad input, 130 interrupted."""

import io
import sys
from collections.abc import Sequence

from sparsebench.cli import commands
from sparsebench.cli.parser import build_parser
from sparsebench.errors import SparsebenchError, format_exception
from sparsebench.execution.executor import configure_garbage_collector


def main(arguments: Sequence[str] | None = None) -> int:
    configure_garbage_collector()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack ±
    try:
        options = vars(build_parser().parse_args(arguments))
        getattr(commands, f"run_{options.pop('command')}")(as_json=options.pop("json", False), **options)
    except BrokenPipeError:  # as in `sparsebench list tasks | head`
        return 0
    except (SparsebenchError, OSError) as error:
        print(f"error: {format_exception(error)}", file=sys.stderr)
        return 1 if isinstance(error, commands.PartialFailure) else 2
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0
