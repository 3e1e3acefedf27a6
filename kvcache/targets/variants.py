"""Each kernel's variants: their defines, their inputs and outputs, and their grids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..spec.formats import Format, dtype_name
from .base import Lined, backlog_of
from .launcher import Kernel, Launch, build_kernel
from .plan import Plan
from .tiling import Tiling, ceil_div

STORAGE = ("storage", "ticket")
_PAGES = ("table", "member")
_ELEMENTS = {"bfloat16": "bfloat16_t", "float16": "half", "float32": "float"}
_ROW_SIMDGROUPS = 4  # in kernels that give each token a simdgroup
_GATHER_BATCH = 4
_MERGE_SIMDGROUPS, _MERGE_BATCH = 8, 8
_MERGE_SLICE = 128
SCORE_SIMDGROUPS = 8
SELECT_THREADS, MOST_SEGMENT, MOST_SELECTED = 256, 16384, 4096


def element_type(dtype: mx.Dtype) -> str:
    return _ELEMENTS[dtype_name(dtype)]


def _format_defines(record_format: Format) -> dict[str, object]:
    keys, values = (
        f"{side.dim}, {side.bits or 0}, {side.group}, {side.data.start}, {side.scales.start}"
        for side in record_format.sides
    )
    return {
        "KV_ELEMENT": element_type(record_format.dtype),
        "KV_LARGEST": f"{mx.finfo(record_format.dtype).max!r}f",
        "KV_RECORD": record_format.record_bytes,
        "KV_KEYS": keys,
        "KV_VALUES": values,
        "KV_QUANTIZED": record_format.quantized,
    }


class AttentionVariant(NamedTuple):
    """All that the text of the attention kernel, and of its merge, depends on."""

    format: Format
    piece_tokens: int
    """That of a pool, or 0 for contiguous storage."""
    tiling: Tiling
    inline: bool
    """Whether the launch stores the call's tokens itself."""
    split: bool
    latent: bool
    softcap: bool
    sinks: mx.Dtype | None
    block: int = 0
    """If each query reads a list of its own, the tokens that an entry stands for."""

    def __str__(self) -> str:
        sides = (f"{s.dim}{f' at {s.bits} bits' if s.bits else ''}" for s in self.format.sides)
        traits = {
            "paged": self.piece_tokens,
            "storing": self.inline,
            "split": self.split,
            "latent": self.latent,
            "softcap": self.softcap,
            "sinks": self.sinks is not None,
            f"lists of blocks of {self.block}": self.block,
        }
        words = [dtype_name(self.format.dtype), " + ".join(sides), f"{self.tiling.columns} columns"]
        return ", ".join(words + [word for word, applies in traits.items() if applies])


class RecentVariant(NamedTuple):
    """Of the sweep over a layer's codes, and of the merge that adds its recent tokens."""

    codes: AttentionVariant
    ring_piece_tokens: int
    stores: bool
    """Whether the merge puts the call's tokens in the ring."""
    encodes: bool
    """Whether it puts them among the codes too."""

    def __str__(self) -> str:
        return f"{self.codes}, recent tokens{', storing' * self.stores}{' both' * self.encodes}"


class TakeVariant(NamedTuple):
    """Of the gather that takes a list of positions."""

    format: Format
    piece_tokens: int

    def __str__(self) -> str:
        sides = " + ".join(str(side.dim) for side in self.format.sides)
        paged = ", paged" if self.piece_tokens else ""
        return f"taking {sides} of {dtype_name(self.format.dtype)}{paged}"


class GroupVariant(NamedTuple):
    """Of the kernel that lines up index rows for their summaries."""

    format: Format
    piece_tokens: int
    group: int

    def __str__(self) -> str:
        rows = f"{2 * self.format.key_dim} of {dtype_name(self.format.dtype)}"
        return f"grouping {rows} by {self.group}{', paged' * bool(self.piece_tokens)}"


class ScoreVariant(NamedTuple):
    """All that the text of the kernel that scores an index depends on."""

    format: Format
    piece_tokens: int
    n_heads: int
    queries: int
    """Those that share one read of the index."""
    summed: bool

    @property
    def padded_heads(self) -> int:
        """Heads that are added up must fill half a tile, or whole ones."""
        unit = 1 if not self.summed else 4 if self.n_heads <= 4 else 8
        return ceil_div(self.n_heads, unit) * unit

    def __str__(self) -> str:
        rows = f"{2 * self.format.key_dim} of {dtype_name(self.format.dtype)}"
        traits = ", summed" * self.summed + ", paged" * bool(self.piece_tokens)
        return f"scoring {rows}, {self.queries} x {self.n_heads} columns{traits}"


Variant = AttentionVariant | RecentVariant | TakeVariant | GroupVariant | ScoreVariant


class Variants:
    def __init__(self, cuda: bool) -> None:
        self._cuda = cuda
        self._kernels: dict[Any, Kernel] = {}

    def kernel(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        record_format: Format | None = None,
        contiguous: bool = False,
        **defines: object,
    ) -> Kernel:
        # The defines must tell apart every dtype that a kernel meets. On CUDA, MLX 0.32.5 reuses
        # the code compiled for one set of dtypes when the same text is launched with another.
        key = name, record_format, *defines.values()
        kernel = self._kernels.get(key)
        if kernel is None:
            defines = {f"KV_{macro.upper()}": value for macro, value in defines.items()}
            if record_format is not None:
                defines |= _format_defines(record_format)
            kernel = build_kernel(self._cuda, name, defines, inputs, outputs, contiguous)
            self._kernels[key] = kernel
        return kernel

    def _layer_kernel(
        self, name: str, plan: Plan, inputs: list[str], outputs: list[str], **defines: object
    ) -> Kernel:
        paged = plan.table is not None
        return self.kernel(
            name,
            ["plan", *inputs, *(_PAGES if paged else ()), *STORAGE],
            ["next_ticket", *outputs],
            plan.spec.format,
            False,
            paged=paged,
            piece_tokens=plan.piece_tokens,
            **defines,
        )

    def append(self, plan: Plan) -> Launch:
        longest = max(row.count for row in plan.rows)
        kernel = self._layer_kernel(
            "append", plan, ["keys", "values"], [], simdgroups=_ROW_SIMDGROUPS
        )
        groups = ceil_div(longest, _ROW_SIMDGROUPS), plan.spec.heads, len(plan.rows)
        return Launch(kernel, groups, 32 * _ROW_SIMDGROUPS, (), 1, backlog_of(longest))

    def gather(self, plan: Plan, new: bool, screen: bool, n_listed: int = 0) -> Launch:
        kernel = self._layer_kernel(
            "gather",
            plan,
            ["positions"] if n_listed else ["keys", "values"] if new else [],
            ["seen_keys", "seen_values", *["spoils_below"] * screen],
            simdgroups=_ROW_SIMDGROUPS,
            batch=_GATHER_BATCH,
            new=new,
            screen=screen,
            listed=n_listed > 0,
        )
        length = n_listed or plan.rows[0].start + plan.rows[0].count
        record_format = plan.spec.format
        shape = len(plan.rows), plan.spec.heads, length
        outputs: list[tuple[Sequence[int], mx.Dtype]] = [
            ((*shape, side.dim), record_format.dtype) for side in record_format.sides
        ]
        outputs += [(shape, mx.uint32)] * screen
        groups = ceil_div(length, _ROW_SIMDGROUPS * _GATHER_BATCH), plan.spec.heads, len(plan.rows)
        # A gather's outputs live until its ticket is evaluated, so it weighs as a write does.
        return Launch(kernel, groups, 32 * _ROW_SIMDGROUPS, outputs, 1, backlog_of(length // 64))

    def group(self, plan: Plan, group: int, n_tokens: int) -> Launch:
        names, sizes = ["lined", "firsts", "ends"], {"simdgroups": _ROW_SIMDGROUPS, "group": group}
        kernel = self._layer_kernel("group", plan, ["given"], names, **sizes)
        outputs = Lined.sizes(plan.spec.format, len(plan.rows), group, n_tokens)
        groups = ceil_div(group - 1 + n_tokens, _ROW_SIMDGROUPS), len(plan.rows), 1
        return Launch(kernel, groups, 32 * _ROW_SIMDGROUPS, outputs, 1)

    def score(self, plan: Plan, variant: ScoreVariant) -> Kernel:
        return self._layer_kernel(
            "score",
            plan,
            ["rule", "queries", *["weights"] * variant.summed],
            ["ranks"],
            simdgroups=SCORE_SIMDGROUPS,
            heads=variant.n_heads,
            padded_heads=variant.padded_heads,
            columns=variant.queries * variant.padded_heads,
            summed=variant.summed,
            latent=True,
            wide_queries=0,
        )

    def select(self) -> Kernel:
        inputs = ["plan", "rule", "ranks", "numbers"]
        sizes = {"threads": SELECT_THREADS, "segment": MOST_SEGMENT, "most": MOST_SELECTED}
        return self.kernel("select", inputs, ["best_ranks", "best"], None, False, **sizes)

    def attend(
        self,
        plan: Plan,
        variant: AttentionVariant,
        shape: Sequence[int],
        per_split: int,
        n_splits: int,
    ) -> tuple[Launch, Launch | None]:
        """The attention launch, and the one that merges its splits, if there are any."""
        _, n_heads, n_queries = shape
        record_format, _, tiling, inline, split, latent, softcap, sinks, block = variant
        dim, dtype = record_format.sides[not latent].dim, record_format.dtype
        kernel = self._layer_kernel(
            "attend",
            plan,
            [
                "queries",
                *["keys", "values"] * inline,
                *["chosen"] * (block > 0),
                *["sinks"] * (sinks is not None),
            ],
            ["out"],
            append=inline,
            sinks=sinks is not None and element_type(sinks),
            split=split,
            latent=latent,
            softcap=softcap,
            block=block or False,
            tilewise=tiling.direct and block > 0,
            **tiling._replace(direct=tiling.direct and not block)._asdict(),
        )
        merge, outputs = None, [_result(shape, dim, dtype)]
        if split:
            columns = plan.spec.heads, n_queries, n_heads // plan.spec.heads
            outputs = [((n_splits, *columns, dim + 2), mx.float32)]
            # The rows of lists all have as many splits.
            merge = self.merge(variant, shape, n_splits // shape[0] if block else n_splits)
        # Attention to lists has no register left for dividing the heads out of the first axis.
        depth = plan.spec.heads if block else 1
        groups = per_split // depth, n_splits, depth
        return Launch(kernel, groups, 32 * tiling.simdgroups, outputs, 1), merge

    def merge(self, variant: AttentionVariant, shape: Sequence[int], most_splits: int) -> Launch:
        defines, groups, result = _merging(variant, shape)
        element = element_type(variant.format.dtype)
        kernel = self.kernel("merge", ["plan", "partials"], ["out"], **defines, element=element)
        simdgroups = min(ceil_div(most_splits, _MERGE_BATCH), _MERGE_SIMDGROUPS)
        return Launch(kernel, groups, 32 * simdgroups, [result])

    def merge_with_recent(self, variant: RecentVariant, shape: Sequence[int], heads: int) -> Launch:
        codes, ring_piece_tokens, stores, encodes = variant
        defines, (n_columns, *others), result = _merging(codes, shape)
        paged = codes.piece_tokens > 0
        inputs = ["plan", "partials", "ring_plan", "queries", *["keys", "values"] * stores]
        inputs += [*["ring_pages", "ring_member"] * paged, *_PAGES * (paged and encodes)]
        kernel = self.kernel(
            "merge",
            [*inputs, "ring", "ring_ticket", *STORAGE * encodes],
            ["next_ring_ticket", *["next_ticket"] * encodes, "out"],
            codes.format,
            **defines,
            recent=True,
            stores=stores,
            encodes=encodes,
            paged=paged,
            piece_tokens=codes.piece_tokens,
            ring_piece_tokens=ring_piece_tokens,
            latent=codes.latent,
            softcap=codes.softcap,
        )
        n_storing = stores * ceil_div(2 * heads * shape[2], _MERGE_SIMDGROUPS)
        groups = n_columns + n_storing, others[0], others[1]
        return Launch(kernel, groups, 32 * _MERGE_SIMDGROUPS, [result], 1 + encodes)


def _merging(
    variant: AttentionVariant, shape: Sequence[int]
) -> tuple[dict[str, Any], tuple[int, int, int], tuple[Sequence[int], mx.Dtype]]:
    """The defines, the grid and the output that all merges have."""
    n_rows, n_heads, n_queries = shape
    dim = variant.format.sides[not variant.latent].dim
    width = next(n for n in range(_MERGE_SLICE, 0, -16) if dim % n == 0)
    defines = {"dim": dim, "slice": width, "simdgroups": _MERGE_SIMDGROUPS, "batch": _MERGE_BATCH}
    groups = n_heads * n_queries, n_rows, dim // width
    return defines, groups, _result(shape, dim, variant.format.dtype)


def _result(shape: Sequence[int], dim: int, dtype: mx.Dtype) -> tuple[Sequence[int], mx.Dtype]:
    n_rows, n_heads, n_queries = shape
    # With one query the two axes need no swap afterwards.
    axes = (n_queries, n_heads) if n_queries > 1 else (n_heads, 1)
    return (n_rows, *axes, dim), dtype
