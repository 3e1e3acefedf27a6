"""`kvcache plan`: how large a model's cache is, without its weights."""

import argparse
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..spec import recurrence
from ..spec.arguments import integer, show_bytes
from ..spec.device import largest_buffer
from ..spec.layout import MAX_ROWS, Layout
from ..spec.model_config import read_config
from ..spec.model_shape import STATE, ModelShape, from_config
from ..spec.retention import MAX_TOKENS, n_blocks
from ..storage.geometry import Geometry
from .options import count, size

HELP = "size a model's cache from its config.json"

_BITS = {"8, 8 bits": (8, 8), "8, 4 bits": (8, 4), "4, 4 bits": (4, 4)}
_RECENT = 64
_LANDMARKS = 4  # A chat's system prompt, turn, prompt's end and last reply's end.


def model_shape(config: Mapping[str, Any]) -> ModelShape:
    """From mlx-lm's code for the model, or else as far as the config tells."""
    try:
        from ..lm import sizing
    except ModuleNotFoundError:
        why = "mlx-lm is not installed"
    else:
        try:
            return sizing.model_shape(config)
        except sizing.UnbuiltError as error:
            why = str(error) if "model_type" in config else "it has no `model_type`"
    note = f"Only the config was read, as {why}."
    try:
        shape = from_config(config)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error} {note}") from None
    return replace(shape, notes=[note, *shape.notes])


def cache_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    """KVCache's arguments for the layers of this model that it stores."""
    options = model_shape(config).options
    if options is None:
        raise ValueError("This model has no attention layers whose keys kvcache can store.")
    return options


@dataclass(frozen=True)
class _Format:
    """A model's cache, with its keys and values stored in one way."""

    shape: ModelShape
    layout: Layout | None
    wide: bool = False

    def nbytes(self, context: int, n_rows: int) -> int:
        kept = sum(part.nbytes(context, self.wide) for part in self.shape.kept)
        return n_rows * kept + (self.layout.nbytes(context, n_rows) if self.layout else 0)

    def longest_context(self, n_rows: int, budget: int) -> int:
        return bisect_right(range(1, MAX_TOKENS + 1), budget, key=lambda n: self.nbytes(n, n_rows))

    def pool_bytes(self, context: int, n_chats: int) -> int:
        """A pool in which so many chats can all run, or take turns, and lose nothing they need.

        A chat that goes on holds its stored window beside a new one. Its checkpoints are those
        that bound the cost of an edit, one at its end, and one being taken. Recent tokens are
        kept for the same bound, and at a few landmarks.
        """
        state = sum(part.nbytes(1, self.wide) + 16 for part in self.shape.kept)  # and alignment
        offsets = recurrence.wanted(0, context, 0, (), context)
        n_states = (
            len(offsets) - len(recurrence.dispensable(offsets, [context], ())) + 2 if state else 0
        )
        layout = self.layout or Layout(**self.shape.stand_in or {})
        estimate = n_chats * (layout.nbytes(context) + n_states * state)
        geometry = Geometry(layout, estimate, largest_buffer())
        n_pages = n_states * -(-state // geometry.page_bytes)
        for spec, block_pages in zip(layout.kinds, geometry.block_pages, strict=True):
            own = spec.retention
            n = own.blocks_to_reach(0, context)
            n = 2 * n if own.bounded else n + 1
            if own.thinned:
                n_rungs = n_states or len(recurrence.rungs(context))
                n += n_rungs * (n_blocks(own.span) + bool(state))
                n += _LANDMARKS * (n_blocks(own.span + own.slack) + 1)
            n_pages += block_pages * n
        return n_chats * n_pages * geometry.page_bytes


def _formats(shape: ModelShape) -> tuple[dict[str, _Format], list[str]]:
    """By name, and why others are missing."""
    options, notes = shape.options, []
    formats = {
        "16 bits": _Format(shape, Layout(**options) if options else None),
        "32 bits": _Format(shape, Layout(**options, dtype=mx.float32) if options else None, True),
    }
    for name, (key_bits, value_bits) in _BITS.items():
        try:
            if options:
                layout = Layout(**options, key_bits=key_bits, value_bits=value_bits)
                formats[name] = _Format(shape, layout)
        except ValueError as error:
            notes.append(f"No {name}: {error}")
    return formats, notes


def _title(shape: ModelShape) -> str:
    if shape.options is None:
        return "no layers whose keys kvcache stores"
    windows = [window for window in shape.options["window"] if window is not None]
    sliding = f", {len(windows)} of them sliding over {windows[0]:,} tokens" if windows else ""
    n_indexed = sum(map(bool, shape.options.get("index_dim", ())))
    indexed = f", {n_indexed} of them with index rows" if n_indexed else ""
    return f"{shape.options['n_layers']} attention layers{sliding}{indexed}"


def _kept_notes(shape: ModelShape, context: int) -> list[str]:
    sizes: Counter[str] = Counter()
    for part in shape.kept:
        sizes[part.kind] += part.nbytes(context)
    return [
        f"Each row includes {show_bytes(n_bytes)} of {STATE}, which is never quantized."
        if kind == STATE
        else f"Each row includes mlx-lm's own {kind}: {show_bytes(n_bytes)} at {context:,} tokens."
        for kind, n_bytes in sizes.items()
    ]


def _recent_notes(
    formats: Mapping[str, _Format], context: int | None, n_chats: int | None
) -> list[str]:
    plain = {name: each.layout for name, each in formats.items() if "4" in name and each.layout}
    layouts = {name: Layout(**own.options(), recent=_RECENT) for name, own in plain.items()}
    if (name := next(iter(plain), None)) is None:
        return []
    ring = show_bytes(layouts[name].nbytes(1) - plain[name].nbytes(1))
    notes = [
        f"With 4 bits, run with --recent {_RECENT}: for {ring} more in each row, it removes most "
        "of their error."
    ]
    if context and n_chats:
        sizes = (
            f"{_as_flag(replace(formats[name], layout=own).pool_bytes(context, n_chats))} at {name}"
            for name, own in layouts.items()
        )
        notes.append(f"With --recent {_RECENT}, --max-bytes is {', and '.join(sizes)}.")
    return notes


def _as_flag(n_bytes: int) -> str:
    """Rounded up by a hundredth at most, as --max-bytes takes it."""
    unit, name = next(u for u in ((10**9, "GB"), (10**6, "MB"), (1, "")) if n_bytes >= u[0])
    return f"{-(-n_bytes * 100 // unit) / 100:.2f}{name}" if name else str(n_bytes)


def plan(
    model: str, context: int | None, n_rows: int, budget: int | None, n_chats: int | None = None
) -> str:
    integer("--batch", n_rows, 1, MAX_ROWS)
    integer("--chats", n_chats or 1, 1, MAX_ROWS)
    shape = model_shape(read_config(model))
    if context is None and (budget is None or n_chats):
        context = shape.context
        if context is None:
            other = "" if n_chats else " or --budget"
            raise ValueError(f"The config gives no context length. Pass --context{other}.")
    formats, missing = _formats(shape)
    notes = [f"The model's own context length is {shape.context:,}."] if shape.context else []
    notes += [*_kept_notes(shape, context or shape.context or 1), *shape.notes, *missing]
    unpooled = sorted({part.kind for part in shape.kept} - {STATE})
    notes += _recent_notes(formats, context, None if unpooled else n_chats)

    columns: dict[str, list[str]] = {}
    if context is not None:
        integer("--context", context, 1, MAX_TOKENS)
        sizes = [each.nbytes(context, n_rows) for each in formats.values()]
        columns[f"At {context:,} tokens"] = [*map(show_bytes, sizes)]
        columns["Bytes"] = [f"{n_bytes:,}" for n_bytes in sizes]
    if budget is not None:
        lengths = [each.longest_context(n_rows, budget) for each in formats.values()]
        columns[f"Longest context in {show_bytes(budget)}"] = [
            {0: "none fits", MAX_TOKENS: "any"}.get(n, f"{n:,}") for n in lengths
        ]
    if n_chats and context:
        if unpooled:
            notes.append(f"No --max-bytes: a pool cannot hold this model's {', '.join(unpooled)}.")
        else:
            columns[f"--max-bytes for {n_chats} chat{'s' * (n_chats > 1)}"] = [
                _as_flag(each.pool_bytes(context, n_chats)) for each in formats.values()
            ]
            if shape.kept:
                notes.append("A running chat holds up to four copies of its state beside the pool.")

    rows = [f"{name:10}" for name in ("Format", *formats)]
    for heading, cells in columns.items():
        width = max(map(len, (heading, *cells))) + 4
        rows = [row + cell.rjust(width) for row, cell in zip(rows, (heading, *cells), strict=True)]
    title = f"{model}: {_title(shape)}; batch of {n_rows}"
    return "\n".join([title, "", *rows, "", *notes]).rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name, a folder or a config file")
    parser.add_argument("--context", type=count, help="tokens per row; default: the model's")
    parser.add_argument("--batch", type=count, default=1, help="rows")
    parser.add_argument("--budget", type=size, help="find the longest context in, say, 16GB")
    parser.add_argument("--chats", type=count, help="find the --max-bytes that keeps so many chats")


def run(args: argparse.Namespace, rest: list[str]) -> int:
    print(plan(args.model, args.context, args.batch, args.budget, args.chats))
    return 0
