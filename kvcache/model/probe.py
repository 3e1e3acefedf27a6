"""Find out how a model uses its caches by running it on a few tokens.

The model runs once on its own caches, and then on kvcache's `ops` target, which performs the same
arithmetic. A way of running it is accepted only if the logits come out the same.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import KVCache
from ..errors import StepError
from ..spec.formats import DTYPES
from .cache import Habits, ModelCache
from .forward import Pass
from .host import Host, leaves, nested_like, without
from .overrides.dry_run import DryRun

# After only two tokens, mlx-vlm's Qwen4 writes outside an array.
_CALLS = ([1, 2, 3], [4, 5], [6])
N_TOKENS = sum(map(len, _CALLS))


class ImageHabits(NamedTuple):
    """How a model attends in a pass with an image."""

    routed: bool = True
    see_ahead: bool = False
    """Whether an image's tokens see each other, so that no pass may end among them."""
    masked_by_cache: bool = False
    """Whether the model allows that only on an empty cache, and the cache's mask must after it."""
    objection: str = ""
    """Why its prompts with images cannot be fed in parts."""


@dataclass(frozen=True)
class Profile:
    """Which of a model's caches kvcache takes over, and how."""

    host: Host
    reason: str
    n_caches: int = 0
    taken: Sequence[int] = ()
    """Their places among the leaves of the model's list of caches."""
    others: Sequence[str] = ()
    """The classes of the rest."""
    shape: dict[str, Any] = field(default_factory=dict)
    """Arguments for KVCache."""
    routed: bool = False
    habits: Habits = field(default_factory=Habits)
    images: ImageHabits = field(default_factory=ImageHabits)
    index_places: Sequence[int] = ()
    """Where the model's own list has caches of index rows. Those go into their layers, and so count
    in none of the numbers above."""
    piped: bool = False
    """Whether the model is one rank's part of a pipeline."""

    @property
    def ends_in_attention(self) -> bool:
        """Whether no later cache, here or on another rank, needs the last taken layer's result."""
        return self.n_caches - 1 in self.taken[-1:] and not self.piped

    def substitute(self, caches: list[Any], cache: ModelCache) -> list[Any]:
        """The model's own list, with layers of `cache` in the places taken."""
        flat, host = [*leaves(caches)], self.host
        if self.index_places:
            caches = without(caches, [flat[place] for place in self.index_places])
            flat = [*leaves(caches)]
        for index, place in enumerate(self.taken):
            chunked = index in self.habits.chunked_layers
            flat[place] = (host.chunked_layer if chunked else host.attention_layer)(cache, index)
        return nested_like(caches, iter(flat))

    def declined(self, reason: str, caches: Sequence[Any]) -> "Profile":
        """That of the same model, if it must keep these caches of its own."""
        others = [type(cache).__name__ for cache in leaves(caches)]
        return Profile(self.host, reason, len(others), others=others)

    def sharing(self, layers: frozenset[int]) -> "Profile":
        return replace(self, habits=self.habits._replace(shared_layers=layers))

    def trial_cache(self) -> ModelCache:
        cache = ModelCache(KVCache(**self.shape, capacity=16, reserve=16, target="ops"))
        cache.habits = self.habits
        return cache


Forward = Callable[..., mx.array]


def _logits(feed: Callable[[mx.array], mx.array]) -> mx.array:
    logits = mx.concatenate([feed(mx.array([tokens])) for tokens in _CALLS], axis=1)
    mx.eval(logits)
    return logits


def _shape_of(caches: list[Any], host: Host) -> dict[str, Any]:
    rings = [c if isinstance(c, host.ring_cache) else None for c in caches]
    return {
        "n_layers": len(caches),
        "n_kv_heads": [c.keys.shape[1] for c in caches],
        "head_dim": [c.keys.shape[3] for c in caches],
        "value_dim": [c.values.shape[3] for c in caches],
        "window": [
            ring.max_size if ring else getattr(c, "chunk_size", None)
            for c, ring in zip(caches, rings, strict=True)
        ],
        "keep": [ring.keep if ring else 0 for ring in rings],
        "dtype": caches[0].keys.dtype,
    }


def _is_plain(cache: Any) -> bool:
    """Whether this stock cache got each token once, as keys and values that kvcache can hold."""
    return (
        cache.offset == N_TOKENS
        and cache.keys.dtype == cache.values.dtype
        and cache.keys.dtype in DTYPES.values()
        and cache.keys.shape[:2] == cache.values.shape[:2] == (1, cache.keys.shape[1])
        and min(cache.keys.shape[3], cache.values.shape[3]) > 0
    )


def fitting(caches: Sequence[Any], host: Host, dry_run: DryRun) -> Profile:
    """With all of a model's own list that one KVCache can stand for, after N_TOKENS on record."""
    indexes, every = dry_run.indexes(), [*leaves(caches)]
    index_of = {id(own[0]): index for own, index in indexes}
    apart = {id(cache) for own, _ in indexes for cache in own[1:]}
    found = [cache for cache in every if id(cache) not in apart]
    known = host.kv_cache, host.ring_cache, host.chunked_cache
    plain = [
        p for p, c in enumerate(found) if (type(c) in known or id(c) in index_of) and _is_plain(c)
    ]
    taken = [place for place in plain if found[place].keys.dtype == found[plain[0]].keys.dtype]
    own = [found[place] for place in taken]
    if not own or index_of.keys() - map(id, own) or len({index.group for _, index in indexes}) > 1:
        return Profile(host, "").declined("none of its layers holds plain keys and values", caches)
    shape = _shape_of(own, host)
    if indexes:
        shape["index_dim"] = [index_of[id(c)].dim if id(c) in index_of else None for c in own]
        shape["index_group"] = indexes[0][1].group
    others = [type(cache).__name__ for place, cache in enumerate(found) if place not in taken]
    chunked = frozenset(i for i, cache in enumerate(own) if type(cache) is host.chunked_cache)
    return Profile(
        *(host, "", len(found), taken, others, shape, True, Habits(chunked_layers=chunked)),
        index_places=[place for place, cache in enumerate(every) if id(cache) in apart],
    )


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


class _Trial:
    def __init__(
        self, forward: Forward, make_stock: Callable[[], list[Any]], wanted: mx.array
    ) -> None:
        self.forward, self.make_stock, self.wanted = forward, make_stock, wanted
        self.reused: set[int] = set()

    def objection(self, profile: Profile) -> str | None:
        """Why the model cannot run this way, if it cannot."""
        watched = profile.sharing(frozenset(range(len(profile.taken))))
        cache, passes, unrouted = watched.trial_cache(), list[Pass](), set[int]()
        caches, self.reused = watched.substitute(self.make_stock(), cache), set()

        def watch(tokens: mx.array) -> mx.array:
            logits, updates = self.forward(tokens, cache=caches), passes[-1].updates
            if len(updates) < len(profile.taken):
                raise StepError("Some layers got no tokens.")
            updates = {layer: u for layer, u in updates.items() if u}  # A sparse layer has none.
            self.reused |= {layer for layer, u in updates.items() if u.uses > profile.routed}
            unrouted.update(layer for layer, u in updates.items() if u.arrays is not None)
            return logits

        def feed(tokens: mx.array) -> mx.array:
            passes.append(Pass(cache, profile.routed, tokens.shape[1]))
            return passes[-1].run(lambda: watch(tokens))

        try:
            got = _logits(feed)
        except Exception as error:  # Anything that a model does with a stand-in or an odd cache.
            if profile.routed:
                return "it works on the keys or the mask by itself"
            if isinstance(error, AttributeError) and "cannot be assigned" in str(error):
                return "it assigns to its cache's keys or values, as sparse attention does"
            return f"it uses its cache in a way that kvcache does not offer ({describe(error)})"
        if any(each.masks_wider_than_a_ring for each in passes):
            # This shows only past the window, which is too far to run here.
            return "its mask is wider than its ring, so prefill and decoding see different windows"
        if profile.routed and unrouted:
            return "it attends with a mask of its own"
        return None if self._agrees(got) else "its logits differ from those on its own cache"

    def batch_error(self, profile: Profile) -> float:
        """How far a ragged batch is from the same rows run alone."""
        try:
            rows = [profile.substitute(self.make_stock(), profile.trial_cache()) for _ in range(2)]
            for caches, tokens in zip(rows, ([1, 2, 3, 4], [1]), strict=True):
                self.forward(mx.array([tokens]), cache=caches)
            batch = [layers[0].merge(layers) for layers in zip(*rows, strict=True)]
            got = self.forward(mx.array([[5], [2]]), cache=batch)[:, 0]
            return float(mx.abs(got - self.wanted[0, mx.array([4, 1])]).max())
        except Exception:
            return math.inf

    def _agrees(self, got: mx.array) -> bool:
        def distance(logits: mx.array) -> mx.array:
            return mx.where(logits == self.wanted, 0, mx.abs(logits - self.wanted)).max()

        largest = mx.where(mx.isfinite(self.wanted), mx.abs(self.wanted), 0).max()
        rounding = largest * max(mx.finfo(self.wanted.dtype).eps, 1e-5)
        return bool(distance(got) <= rounding)


def probe(model: Any, host: Host, forward: Forward, make_stock: Callable[[], list[Any]]) -> Profile:
    """`forward` is the model's own __call__, with attention routed."""
    dry_run = DryRun(model)
    try:
        caches = make_stock()
        with dry_run.recording():
            wanted = _logits(lambda tokens: forward(tokens, cache=caches))
    except Exception as error:  # The model is the user's, and may need more than tokens.
        return Profile(host, f"it does not run on plain tokens ({describe(error)})")
    if not (profile := fitting(caches, host, dry_run)).taken:
        return profile

    trial = _Trial(forward, make_stock, wanted)
    reason: str | None = "its attention differs from the one that kvcache has for its family"
    if dry_run.agrees():
        with dry_run.replaying():
            reason = trial.objection(profile)
    if reason and "index_dim" in profile.shape:  # The model's own code cannot read that index.
        return profile.declined(reason, caches)
    if reason:
        profile = replace(profile, routed=False, reason=reason)
        if reason := trial.objection(profile):
            return profile.declined(reason, caches)
    profile = profile.sharing(frozenset(trial.reused))
    if not profile.routed or dry_run.modules:  # After detach(), they run their own code.
        # Attention by hand may give its scores an axis for the query groups, as Gemma 2's does.
        # A batch's mask then needs that axis too, or its rows would line up with the KV heads.
        grouped = replace(profile, habits=profile.habits._replace(mask_rank=5))
        if 4 * trial.batch_error(grouped) < trial.batch_error(profile):
            return grouped
    return profile
