"""`kvcache serve`: a server for agents, with the routes and flags of mlx-lm's."""

import argparse

from . import options

HELP = "serve a model over HTTP; this also takes the options of mlx-lm's server"
FORWARDS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_attach_flags(parser)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    from ..lm import private

    private.check_server()  # before the imports that would fail
    from ..lm.server.serving import serve

    serve(options.attach_options(args), rest)
    return 0
