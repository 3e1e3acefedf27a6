"""Compile and test, ahead of any request, the kernels that a model's short calls will need."""

from collections.abc import Callable, Iterator
from time import perf_counter

import mlx.core as mx

from .. import targets
from ..targets.base import Target
from ..targets.kernels import KernelTarget
from ..targets.plan import Plan
from ..targets.selftest import LayerCase
from ..targets.variants import Variant
from . import crossover, readers
from .call import Call, watcher

MOST_TOKENS = 64


def warm(forward: Callable[[], object]) -> str:
    """Prepare for calls of 1 to 64 tokens like those that `forward` makes, and say so in a line.

    Only a model's own pass shows its query heads, sinks and softcaps. So `forward` runs one, of a
    single token, on a new cache like those that the model will get.
    """
    start, passed, crossovers = perf_counter(), dict[Variant, bool](), set[int]()

    def prepare_for(call: Call, plan: Plan) -> None:
        if not isinstance(target := call.store.target, KernelTarget):
            return
        targets.compile_storage(target, LayerCase.of(call.spec, plan.piece_tokens))
        if call.spec.retention.companion or not (
            call.signature.has_queries and target.fuses(call.spec)
        ):
            return
        for variant in _variants(target, call, plan.piece_tokens):
            passed[variant] = targets.admits(target, variant, compiled=True)
        if target.automatic and (shape := crossover.Shape.of(call.signature)).races:
            crossovers.add(crossover.length(target, shape, plan.piece_tokens))

    def prepare_to_read(target: Target, request: readers.Request, plan: Plan) -> None:
        for variant in filter(None, _sparse_variants(target, request, plan)):
            passed[variant] = targets.admits(target, variant, compiled=True)

    tokens = watcher.set(prepare_for), readers.watcher.set(prepare_to_read)
    try:
        mx.eval(forward())
    finally:
        watcher.reset(tokens[0])
        readers.watcher.reset(tokens[1])
    return _summary(list(passed.values()), min(crossovers, default=None), perf_counter() - start)


def _variants(target: KernelTarget, call: Call, piece_tokens: int) -> Iterator[Variant]:
    own, storage = call.signature, (call.spec.format, piece_tokens)
    group = own.n_heads // call.spec.heads
    for n_tokens in range(1, MOST_TOKENS + 1):
        if own.has_keys and call.store.overruns(call.kind, n_tokens):
            return
        how = own.scoring, group, n_tokens, own.has_keys, own.sinks
        if call.ring is None:
            variant = target.variant(storage[0], storage[1], *how)
            yield from (variant, variant._replace(split=True))
        else:
            ring = call.ring.spec.retention.span, call.ring.write_plan.piece_tokens
            yield target.recent_variant(storage, ring, *how)


def _sparse_variants(target: Target, own: readers.Request, plan: Plan) -> Iterator[Variant | None]:
    for n_tokens in range(1, MOST_TOKENS + 1):
        if isinstance(own, readers.Choose):
            yield target.choosing_variant(plan, own.choice, own.n_heads, n_tokens)
        elif isinstance(own, readers.AttendChosen) and not own.recent:
            how = own.listing, own.scoring, own.n_heads, n_tokens, own.sinks
            yield target.chosen_variant(plan, *how)


def _summary(passed: list[bool], least_gathered: int | None, seconds: float) -> str:
    if not passed:
        return "There is no attention kernel to warm."
    line = (
        f"Warmed {sum(passed)} variants of attention for calls of 1 to {MOST_TOKENS} tokens "
        f"in {seconds:.1f} s"
    )
    if not all(passed):
        line += f"; {passed.count(False)} more failed the self-test, and their calls gather"
    if least_gathered is not None and least_gathered <= MOST_TOKENS:
        line += f"; on long histories, gathering is quicker from {least_gathered} tokens"
    return f"{line}."
