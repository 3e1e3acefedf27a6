"""`python -m kvcache bench`: kvcache against stock attention, on this machine."""

import argparse
import os
import platform
import statistics
import sys
from functools import partial
from time import perf_counter

import mlx.core as mx

from ... import targets
from ...cache import KVCache
from ...errors import KVCacheError
from ...spec.arguments import show_bytes
from ...spec.device import free_memory
from ...spec.retention import BLOCK_TOKENS
from ...spec.versions import is_tested
from ...step import crossover
from ...targets import memo, race, timing, tuning
from ...targets.base import Scoring, Target
from ...targets.kernels import KernelTarget
from ...targets.selftest import LayerCase
from .. import options
from .stock import StockSide
from .tuner import describe, tune
from .work import Model, Work, longest_context, read_model, works

HELP = "time kvcache against stock attention on this machine"
_LEAST_ROUNDS = 5


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        help="a Hugging Face name, a folder or a config file; default: Llama 3 8B's shape",
    )
    parser.add_argument(
        "--context", type=options.count, help="the longest history; default: 64k, or what fits"
    )
    parser.add_argument(
        "--seconds",
        type=options.count_or_zero,
        default=40,
        help="time to spend on the table, and as much again with --tune; default: 40",
    )
    parser.add_argument(
        "--tune", action="store_true", help="first find and remember the best tuning for this GPU"
    )
    options.add_target(parser)


def _row(model: Model, work: Work, target: str, seconds: float) -> str:
    layers = work.layers(model)
    sides = StockSide(layers, work.n_held, work.n_steps * work.n_new), work.side(layers, target)
    arrays = timing.inputs(layers, work.n_new)
    times = timing.take_turns(sides, arrays, work.n_steps, _LEAST_ROUNDS, seconds)
    stock, ours = map(statistics.median, times)
    cells = [f"{median * 1e6 / len(layers):,.0f}" for median in (stock, ours)]
    cells.append(f"{timing.median_ratio(*times):.2f}x")
    cells.append(f"{work.bytes_read(layers) / ours / 1e9:,.1f}" if work.n_held else "")
    return f"| {work} | {' | '.join(cells)} |"


def _heading(model: Model, target: Target) -> list[str]:
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.platform()
    version = memo.mlx_version()
    runner = target.name
    if isinstance(target, KernelTarget):
        runner += f", tuning: {describe(target.tuning, tuning.candidates(target.name)[0])}"
    elif reason := targets.reason_for(target):
        runner += f", because {reason}"
    return [
        f"- Device: {memo.device_name()}, {show_bytes(free_memory())} usable, {system}",
        f"- MLX {version}{'' if is_tested('mlx', version) else ' (untested)'}, "
        f"Python {platform.python_version()}, kernels {memo.source_digest()[:8]}",
        f"- Model: {model.name}. Layers: {model}",
        f"- Target: {runner}",
    ]


def _race(model: Model, target: Target) -> list[str]:
    """Run the races of first use again, which replaces the results that are remembered."""
    if not isinstance(target, KernelTarget):
        return []
    _progress("racing the ops target")
    lines = []
    if (ratio := targets.raced(target, model.layout, KVCache, again=True)) is not None:
        winner = "ops" if ratio >= race.CLEAR_LOSS else target.name
        lines.append(
            f"- Race: {target.name} takes {ratio:.2f} times as long as ops, so a plain cache "
            f"outside a pool gets {winner}"
        )
    _progress("racing gathering")
    for spec, query_heads, latent in dict.fromkeys(model.layers(len(model.layout.layers))):
        shape = crossover.Shape(spec, query_heads, Scoring(1.0, latent=latent))
        if target.fuses(spec) and shape.races:
            plain, paged = (crossover.length(target, shape, n, True) for n in (0, BLOCK_TOKENS))
            kind = "sliding" if spec.retention.bounded else "global"
            lines.append(
                f"- Race: {kind} layers gather from {plain} new tokens, in a pool from {paged}"
            )
    return lines


def run(args: argparse.Namespace, rest: list[str]) -> int:
    model = read_model(args.model)
    context = longest_context(model, args.context)
    _progress("self-test")
    tested = partial(targets.resolve, args.target, list(map(LayerCase.of, model.layout.kinds)))
    target, tuning_lines = tested(), []
    if args.tune:
        if not isinstance(target, KernelTarget):
            raise ValueError('The "ops" target runs no kernels to tune. Leave out --tune.')
        tuning_lines = ["", *tune(target.name, model, context, args.seconds, _progress)]
        target = tested()

    lines = [*_heading(model, target), *_race(model, target), ""]
    lines += [
        "| Work | Stock, µs | kvcache, µs | Speed-up | GB/s read |",
        "|---|---:|---:|---:|---:|",
    ]
    rows, failures = works(model, context), []
    deadline = perf_counter() + args.seconds
    for i, work in enumerate(rows):
        _progress(f"timing {i + 1} of {len(rows)}: {work}")
        share = (deadline - perf_counter()) / (len(rows) - i)  # of what compiling has left
        try:
            lines.append(_row(model, work, target.name, share))
        except (KVCacheError, RuntimeError) as error:  # The other rows still make a report.
            lines.append(f"| {work} | | failed | | |")
            failures += ["", f"{work} failed: {str(error).strip().partition(os.linesep)[0]}"]
        mx.clear_cache()
    note = (
        "Medians per layer of writing and attending, Python included, with the sides in turns. "
        "Stock is MLX's attention on plain 16-bit arrays in every row. Below 1x is a loss."
    )
    print("\n".join([*lines, "", note, *failures, *tuning_lines]))
    return 1 if failures else 0
