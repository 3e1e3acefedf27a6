"""`kvcache serve`: mlx-lm's server with kvcache attached."""

import argparse

from . import options

HELP = "start mlx-lm's server with kvcache attached; it also takes that server's options"
FORWARDS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_attach_flags(parser)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    from ..lm.server.serving import serve

    serve(options.attach_options(args), rest)
    return 0
