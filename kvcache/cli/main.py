"""The command line: check, plan and serve."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

from ..errors import KVCacheError
from ..spec.arguments import TARGETS, byte_size, integer
from . import check, plan


def _reporting(parse: Callable[[str], int]) -> Callable[[str], int]:
    """argparse shows the message of an ArgumentTypeError, and hides that of a ValueError."""

    def parser(text: str) -> int:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parser


def _count(text: str, least: int = 1) -> int:
    match = re.fullmatch(r"(-?\d+|\d{1,3}(?:[,_]\d{3})+)\s*(k?)", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is no whole number. Write it like 32768 or 32k.")
    return integer("value", int(match[1].replace(",", "")) * (1024 if match[2] else 1), least)


def _parser() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    size, count = _reporting(lambda text: byte_size("size", text)), _reporting(_count)
    parser = argparse.ArgumentParser(prog="kvcache")
    commands = parser.add_subparsers(dest="command", required=True)

    checking = commands.add_parser("check", help="run the kernels' reference cases on this machine")
    checking.add_argument("--target", choices=TARGETS, help="default: the best one here")

    planning = commands.add_parser("plan", help="size a model's cache from its config.json")
    planning.add_argument("model", help="a Hugging Face name, a folder or a config file")
    planning.add_argument("--context", type=count, help="tokens per row; default: the model's")
    planning.add_argument("--batch", type=count, default=1, help="rows")
    planning.add_argument("--budget", type=size, help="find the longest context in, say, 16GB")

    serving = commands.add_parser(
        "serve",
        help="start mlx-lm's server with kvcache attached",
        add_help=False,
        allow_abbrev=False,
    )
    or_zero = _reporting(lambda text: _count(text, least=0))
    for flag, kind, explanation in (
        ("--max-bytes", size, "share one pool of this size, such as 8GB, among all requests"),
        ("--capacity", count, "the most tokens in a request; default: the model's context length"),
        ("--reserve", count, "tokens of room that a request starts with"),
        ("--window", count, "make every layer slide over at most this many tokens"),
        ("--keep", or_zero, "first tokens that --window never evicts"),
        ("--rollback", or_zero, "how far a sliding layer can be trimmed back"),
    ):
        serving.add_argument(flag, type=kind, help=explanation)
    serving.add_argument("--key-bits", type=int, choices=(8, 4), help="quantize the keys")
    serving.add_argument("--value-bits", type=int, choices=(8, 4), help="quantize the values")
    serving.add_argument("--target", choices=TARGETS, help="default: the best one here")
    return parser, serving


def main(argv: list[str] | None = None) -> int:
    parser, serving = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if args.command == "check":
            return 0 if check.run(args.target) else 1
        if args.command == "plan":
            print(plan.plan(args.model, args.context, args.batch, args.budget))
            return 0
        from ..lm.server.serving import serve

        if {"-h", "--help"} & set(rest):
            print(
                serving.format_help(), "And the options of mlx-lm's server:", sep="\n", end="\n\n"
            )
        options: dict[str, Any] = {k: v for k, v in vars(args).items() if v is not None}
        del options["command"]
        serve(options, rest)
        return 0
    except (KVCacheError, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
