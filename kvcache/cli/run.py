"""`kvcache run`: one of mlx-lm's commands, with kvcache attached."""

import argparse

from . import options

HELP = "run one of mlx-lm's commands with kvcache attached; it also takes that command's options"
FORWARDS = True

_COMMANDS = ("generate", "chat", "cache_prompt", "benchmark", "evaluate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", metavar="COMMAND", nargs="?", help=", ".join(_COMMANDS))
    options.add_attach_flags(parser)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    if args.tool is None and {"-h", "--help"} & set(rest):
        return 0
    if args.tool not in _COMMANDS:
        given = "" if args.tool is None else f", not {args.tool!r}"
        raise ValueError(f"`run` takes one of {', '.join(_COMMANDS)} first{given}.")
    from ..lm.commands import run_command

    run_command(args.tool, options.attach_options(args), rest)
    return 0
