"""The `kvcache` command.

Each module of this folder that has a `HELP` is a command of its name, and offers
`add_arguments(parser)` and `run(args, rest) -> int`. One that sets `FORWARDS = True` gets the
arguments that it does not know, `--help` among them, in `rest`, to pass them on to mlx-lm.
All are imported at start, so they import `kvcache.lm`, which needs mlx-lm, only inside `run`.
"""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

from ..errors import KVCacheError


def _commands() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: importlib.import_module(f"{__package__}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "HELP")}


def main(argv: list[str] | None = None) -> int:
    commands = _commands()
    parser = argparse.ArgumentParser(prog="kvcache")
    choices = parser.add_subparsers(dest="command", required=True)
    forwarding = {name for name, command in commands.items() if getattr(command, "FORWARDS", False)}
    for name, command in commands.items():
        whole = name not in forwarding
        command.add_arguments(
            choices.add_parser(
                name,
                help=command.HELP,
                description=command.HELP,
                add_help=whole,
                allow_abbrev=whole,
            )
        )
    args, rest = parser.parse_known_args(argv)
    if args.command not in forwarding and rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if {"-h", "--help"} & set(rest):
        print(choices.choices[args.command].format_help(), flush=True)
    try:
        return commands[args.command].run(args, rest)
    except (KVCacheError, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
