"""The shapes of a model's caches, from mlx-lm's code for it and without its weights.

MLX is lazy, so the model can be built and called with nothing computed or allocated, and its
caches then hold arrays that have shapes. The call is made inside a transform, where a model that
asks for a value gets an error instead of the computation.
"""

import copy
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models import cache as stock

from ..errors import KVCacheError
from ..model.host import leaves
from ..model.overrides import replacement
from ..model.overrides.dry_run import DryRun
from ..model.probe import N_TOKENS, describe, fitting
from ..model.state_probe import stand_in_shape
from ..spec.layout import MAX_LAYERS
from ..spec.model_config import context_length, text_config
from ..spec.model_shape import STATE, Kept, ModelShape
from ..spec.retention import MAX_TOKENS
from . import private
from .mlx_lm_host import HOST as MLX_LM

_COUNT = re.compile(r"(num|n)_(\w+_)?(layers?|experts|loops)$")
_LONG = 4096  # tokens, past the window of a cache whose growth has to be measured


class UnbuiltError(KVCacheError):
    """mlx-lm has no code for this config, or that code does not take it."""


def model_shape(config: Mapping[str, Any]) -> ModelShape:
    _check_counts(config)
    try:
        with redirect_stdout(io.StringIO()):  # olmo prints what it lacks, and exits.
            model = _built(config)
        replacement.replace(model, MLX_LM)
        watch = _Watch(list(leaves(caches := stock.make_prompt_cache(model))))
        with (dry_run := DryRun(model)).recording():
            _trace(model, caches, N_TOKENS)
        profile = fitting(caches, MLX_LM, dry_run)
        if watch.refused() and not profile.index_places:
            profile = profile.declined("", caches)
        options = profile.shape or None
        found = [c for place, c in enumerate(watch.caches) if place not in profile.index_places]
        others = [cache for place, cache in enumerate(found) if place not in profile.taken]
        kept = [*_kept(model, caches, others)]
    except (Exception, SystemExit) as error:  # A model's code may raise anything at a config.
        raise UnbuiltError(f"mlx-lm cannot build this model ({describe(error)})") from None
    notes = []
    if options and options.pop("dtype") == mx.float32:
        notes.append("This model computes its keys in 32 bits, whatever its weights.")
    args = getattr(getattr(model, "language_model", model), "args", None)
    context = context_length(config) or (args and context_length(vars(args)))
    stand_in = None if options else stand_in_shape(sum(part.nbytes(1) for part in kept))
    return ModelShape(options, context, kept, notes, stand_in)


def _check_counts(settings: Mapping[str, Any]) -> None:
    """A model's code loops over these."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check_counts(value)
        elif _COUNT.search(name) and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"`{name}` must be at most {MAX_LAYERS:,}, not {value:,}.")


def _built(config: Mapping[str, Any]) -> Any:
    if "model_file" in config:
        raise ValueError("it has code of its own, which is not run here")
    model_class, args_class = private.model_classes(dict(config))
    model = model_class(args_class.from_dict(copy.deepcopy(dict(config))))
    inner = text_config(config)
    if len(inner.get("layer_types") or ()) == len(model.layers) < inner.get("num_hidden_layers", 0):
        raise ValueError("its `layer_types` are fewer than its layers")
    casts = getattr(model, "cast_predicate", lambda path: True)  # as in mlx_lm.convert

    def halved(path: str, weight: mx.array) -> mx.array:
        floating = mx.issubdtype(weight.dtype, mx.floating)
        return weight.astype(mx.bfloat16) if floating and casts(path) else weight

    model.update(tree_map_with_path(halved, model.parameters()))
    if config["model_type"] == "dbrx":  # It picks experts by their values, in Python.
        for layer in model.layers:
            layer.ffn = nn.Identity()
    return model.eval()


def _trace(model: Any, caches: list[Any], n_tokens: int) -> None:
    def call(tokens: mx.array) -> mx.array:
        model(tokens, cache=caches)
        raise _TracedError

    try:
        # Unlike mx.compile, which does nothing under MLX_DISABLE_COMPILE, this always traces.
        mx.vmap(call)(mx.zeros((1, 1, n_tokens), mx.int32))
    except _TracedError:
        return


class _TracedError(Exception):
    """Leaves the trace before MLX does anything with it."""


class _Watch:
    """Sees the two habits for which the probe leaves a model its own cache."""

    def __init__(self, caches: list[Any]) -> None:
        self.caches = caches
        self._stored: dict[int, tuple[Any, Any, Any]] = {}
        self._wide_mask = False
        for cache in caches:
            if type(cache) in (stock.KVCache, stock.RotatingKVCache):
                self._watch(cache)

    def _watch(self, cache: Any) -> None:
        own_update, own_mask = cache.update_and_fetch, cache.make_mask

        def update(keys: mx.array, values: mx.array) -> Any:
            result = own_update(keys, values)
            self._stored[id(cache)] = cache, cache.keys, cache.values
            return result

        def mask(n_tokens: int, **how: Any) -> Any:
            self._wide_mask |= (how.get("window_size") or 0) > getattr(cache, "max_size", 2**62)
            return own_mask(n_tokens, **how)

        cache.update_and_fetch, cache.make_mask = update, mask

    def refused(self) -> bool:
        assigned = (c.keys is not k or c.values is not v for c, k, v in self._stored.values())
        return self._wide_mask or any(assigned)


def _kept(model: Any, caches: list[Any], others: list[Any]) -> Iterator[Kept]:
    unknown = []
    for cache in others:
        name = type(cache).__name__
        if isinstance(cache, stock.ArraysCache):
            yield from (Kept(STATE, x.nbytes, x.dtype == mx.bfloat16) for x in _arrays(cache.cache))
        elif isinstance(cache, stock.KVCache | stock.RotatingKVCache):
            most = getattr(cache, "max_size", MAX_TOKENS)
            for x in () if cache.empty() else (cache.keys, cache.values):
                yield Kept(name, x.nbytes / x.shape[2], x.dtype == mx.bfloat16, most)
        elif cache is not None:
            unknown.append(cache)
    if unknown:
        _trace(model, caches, _LONG - N_TOKENS)
        first = _bytes_by_dtype(unknown)
        _trace(model, caches, _LONG)
        for dtype, n_bytes in _bytes_by_dtype(unknown).items():
            name, growth = type(unknown[0]).__name__, n_bytes - first[dtype]
            yield Kept(name, first[dtype] - growth, dtype == mx.bfloat16)
            yield Kept(name, growth / _LONG, dtype == mx.bfloat16, MAX_TOKENS)


def _bytes_by_dtype(caches: list[Any]) -> Counter[mx.Dtype]:
    sizes: Counter[mx.Dtype] = Counter()
    for x in _arrays([cache.state for cache in caches]):
        sizes[x.dtype] += x.nbytes
    return sizes


def _arrays(tree: Any) -> list[mx.array]:
    return [x for x in dict(tree_flatten(tree)).values() if isinstance(x, mx.array) and x.ndim]
