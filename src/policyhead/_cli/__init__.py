"""The `policyhead` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from policyhead._cli import demo, train
from policyhead._cli.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="policyhead", description="Fast, small and exact policy losses for language models."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    demo.add_to(commands)
    train.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except UserError as error:
        print(f"policyhead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
