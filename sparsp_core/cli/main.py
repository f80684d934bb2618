"""The command line. Each command imports what it needs when it runs, so `run` works without torch."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from sparsp_core.cli import doctor, jobs, plan, run, serve, templates
from sparsp_core.cli.common import printable
from sparsp_core.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it has a code page that lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="python -m sparsp_core", description="SparSP for ComfyUI")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in run, jobs, plan, doctor, serve, templates:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(command=module.main)
    args = parser.parse_args(arguments)
    try:
        code = int(args.command(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # a reader such as `head` has seen enough; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
