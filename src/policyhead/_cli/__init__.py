"""The `policyhead` command."""

import argparse
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from policyhead import __version__
from policyhead._cli import demo, doctor, train
from policyhead._train.errors import TrainError, one_line

_SECONDS_TO_EXIT = 10


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A later flag would change what an abbreviation means.
        options["allow_abbrev"] = False
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see --help\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="policyhead",
        description="Fast, small and exact policy losses for language models.",
        epilog="`policyhead COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (doctor, demo, train):
        command.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    status = _run(build_parser().parse_args(arguments))
    # Python waits at exit for threads and children, and a reward that hung may have left some.
    others: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
    is_held_up = not all(x.daemon or x is threading.current_thread() for x in others)
    if arguments is None and is_held_up:
        timer = threading.Timer(_SECONDS_TO_EXIT, _exit_now, [status])
        timer.daemon = True
        timer.start()
    return status


def _exit_now(status: int) -> NoReturn:
    # A pool's workers would wait for work for ever, and keep a pipe such as `| tee` open.
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


def _run(options: argparse.Namespace) -> int:
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `policyhead doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except TrainError as error:
        print(f"policyhead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
