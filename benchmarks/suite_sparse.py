"""Scoring, choosing and attending, at DeepSeek-V3.2's and qwen4_exp's shapes.

The peer is the host's own attention module on its own cache. Its hidden size is so small that its
projections, which kvcache's side leaves out, cost next to nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from harness import (
    MODE,
    K,
    Result,
    against_floor,
    clean,
    compare,
    race,
    seconds,
    share,
    size_name,
    sized,
)
from mlx_lm.models import cache as stock
from mlx_lm.models import deepseek_v32

import kvcache
from kvcache import KVCache, Step

_HIDDEN, _BUDGET = 64, sized(2 * K, 16)
_ROWS, _LAYERS = (16, 8) if MODE == "real" else (2, 2)
_LONG, _STEPS = sized(128 * K, 256), sized(250, 32)  # The steps that are timed end below `_LONG`.
_NEW, _HELD, _MOST_HELD = sized((2 * K, 32 * K, 256 * K), (24, 64, 128))
_MOST_TEMPORARIES = 2e9


def _noise(*shape: int) -> mx.array:
    mx.eval(drawn := mx.random.normal(shape, mx.bfloat16))
    return drawn


def _history(n_rows: int, *shape: int) -> mx.array:
    """Every row is the same, since drawing them all would take several times their memory."""
    return mx.broadcast_to(_noise(1, *shape), (n_rows, *shape))


class _Family(ABC):
    name: str
    host: str
    options: dict[str, Any]
    """KVCache's."""
    heads: int
    query_dim: int
    index_heads: int
    module: Any
    prefill_target: float
    peer_is_slow_on_cuda = False
    summarize: Any = None

    @abstractmethod
    def layer(self, step: Step, layer: int, x: dict[str, mx.array]) -> mx.array: ...

    @abstractmethod
    def peer_cache(self, n_rows: int, n_held: int) -> Any: ...

    @abstractmethod
    def peer_layer(self, cache: Any, x: mx.array) -> mx.array: ...

    def inputs(self, n_rows: int, n_tokens: int, asking: bool = True) -> dict[str, mx.array]:
        """Lying token by token, as a model's projections do."""
        own = self.options
        sizes = {
            "keys": (own["n_kv_heads"], own["head_dim"]),
            "values": (own["n_kv_heads"], own["value_dim"]),
            "rows": (1, own["index_dim"]),
        }
        if asking:
            sizes["queries"] = self.heads, self.query_dim
            sizes["asking"] = self.index_heads, own["index_dim"]
        x = {name: _noise(n_rows, n_tokens, *size).swapaxes(1, 2) for name, size in sizes.items()}
        return x | {"weights": _noise(n_rows, self.index_heads, n_tokens).astype(mx.float32)}

    def cache(self, n_layers: int, n_rows: int, n_held: int) -> KVCache:
        sizes = {"n_layers": n_layers, "batch_size": n_rows, "capacity": n_held + _NEW}
        cache, most = KVCache(**self.options, **sizes), 256 * K // n_rows
        for done in range(0, n_held, most):
            x = self.inputs(n_rows, min(most, n_held - done), asking=False)
            for layer in range(n_layers):
                cache.append_index(layer, x["rows"], summarize=self.summarize)
                cache.append(layer, x["keys"], x["values"])
            mx.eval(cache.state)
        return cache

    def live_bytes(self, n_held: int) -> int:
        """One row's index, and the tokens that it chooses."""
        own = self.options
        index = n_held // own.get("index_group", 1) * own["index_dim"]
        return 2 * (index + _BUDGET * own["n_kv_heads"] * (own["head_dim"] + own["value_dim"]))


class _DeepSeek(_Family):
    name, host, prefill_target = "DeepSeek-V3.2", "mlx-lm", 3

    def __init__(self) -> None:
        self.heads, self.index_heads, rank = sized((128, 64, 512), (4, 4, 128))
        self.options = {"n_kv_heads": 1, "head_dim": rank, "value_dim": 64, "index_dim": 128}
        self.query_dim = rank + 64
        args = deepseek_v32.ModelArgs(
            hidden_size=_HIDDEN,
            q_lora_rank=_HIDDEN,
            kv_lora_rank=rank,
            num_attention_heads=self.heads,
            index_n_heads=self.index_heads,
            index_topk=_BUDGET,
        )
        self.module = deepseek_v32.DeepseekV32Attention(args)
        self.module.set_dtype(mx.bfloat16)

    def layer(self, step: Step, layer: int, x: dict[str, mx.array]) -> mx.array:
        chosen = step.choose(layer, x["asking"], x["rows"], _BUDGET, weights=x["weights"])
        attend = partial(step.attend_chosen, layer, latent=True)
        if step.n_tokens == 1:
            return attend(x["queries"], x["keys"], x["values"], chosen)
        # The peer's prefill expands the history, so absorbing those matrices belongs to this side.
        content = self.module.embed_q(mx.tile(x["queries"][..., :32], 4))
        queries = mx.concatenate([content, x["queries"][..., -64:]], axis=-1)
        return self.module.unembed_out(attend(queries, x["keys"], x["values"], chosen))

    def peer_cache(self, n_rows: int, n_held: int) -> Any:
        caches = stock.KVCache(), stock.KVCache()
        for cache, dims in zip(caches, [(self.options["head_dim"], 64), (128, 128)], strict=True):
            mx.eval(cache.update_and_fetch(*(_history(n_rows, 1, n_held, dim) for dim in dims)))
        return stock.CacheList(*caches)

    def peer_layer(self, cache: Any, x: mx.array) -> mx.array:
        mask = cache[0].make_mask(x.shape[1], return_array=True, window_size=None)
        return self.module(x, mask, cache)


class _Qwen(_Family):
    name, host, prefill_target = "qwen4_exp", "mlx-vlm", 1
    peer_is_slow_on_cuda = True  # Its sparse prefill kernel, and skipping masked keys, need Metal.

    def __init__(self) -> None:
        from mlx_vlm.models.qwen4_exp import language

        self.heads, self.index_heads, self.query_dim = sized(24, 4), 4, 256
        self.options = {"n_kv_heads": 2, "head_dim": 256, "value_dim": 256, "index_dim": 128}
        self.options["index_group"] = 4
        rope = {"mrope_section": [11, 11, 10], "rope_theta": 1e7, "partial_rotary_factor": 0.25}
        config = SimpleNamespace(
            **{"hidden_size": _HIDDEN, "num_attention_heads": self.heads, "head_dim": 256},
            **{"num_key_value_heads": 2, "attention_bias": False, "rms_norm_eps": 1e-6},
            **{"max_position_embeddings": 256 * K, "rope_parameters": rope | {"type": "default"}},
            **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
            **{"indexer_budget": _BUDGET, "indexer_compress_ratio": 4},
        )
        self.module, self._cache = language.Qwen4ExpAttention(config), language.QSAKVCache
        self.module.set_dtype(mx.bfloat16)

    def summarize(self, groups: mx.array, firsts: mx.array) -> mx.array:
        pooled = mx.fast.rms_norm(groups.astype(mx.float32).mean(3), None, 1e-6)
        return mx.fast.rope(pooled, 64, traditional=False, base=1e7, scale=1, offset=firsts[:, 0])

    def layer(self, step: Step, layer: int, x: dict[str, mx.array]) -> mx.array:
        how = {"weights": mx.ones(1), "summarize": self.summarize}
        chosen = step.choose(layer, x["asking"], x["rows"], _BUDGET // 4, **how)
        return step.attend_chosen(layer, x["queries"], x["keys"], x["values"], chosen, block=4)

    def peer_cache(self, n_rows: int, n_held: int) -> Any:
        cache = self._cache()
        mx.eval(cache.update_and_fetch(*(_history(n_rows, 2, n_held, 256) for _ in range(2))))
        positions = mx.broadcast_to(mx.arange(n_held), (n_rows, n_held))
        mx.eval(cache.update_indexer(_history(n_rows, n_held, 128), positions))
        return cache

    def peer_layer(self, cache: Any, x: mx.array) -> mx.array:
        return self.module(x, "causal" if x.shape[1] > 1 else None, cache)


def _decoder(family: _Family, n_layers: int) -> Callable[[], mx.array]:
    """Each layer's inputs come from the one before, so layers cannot overlap, as in a model."""
    cache, inputs = family.cache(n_layers, _ROWS, _LONG - _STEPS), family.inputs(_ROWS, 1)

    @kvcache.capture
    def forward(step: Step, x: dict[str, mx.array]) -> mx.array:
        for layer in range(n_layers):
            out = family.layer(step, layer, x)
            x = x | {"rows": out[:, :1, :, :128]}
        return out

    def decode() -> mx.array:
        out = forward(step := cache.prepare(1), inputs)
        step.commit()
        return out

    return decode


def _temporaries(call: Callable[[], Any]) -> int:
    mx.eval(call())
    clean()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(call())
    return mx.get_peak_memory() - before


def _decoding(make: Callable[[], _Family]) -> Iterator[Result]:
    family = make()
    name, live = f"{family.name}, {_ROWS} rows of {size_name(_LONG)}", family.live_bytes(_LONG)
    read = _ROWS * live + _temporaries(_decoder(family, 1))
    meaning = "of the bytes read are index or chosen rows, and the rest temporaries"
    yield Result(f"{name}, bytes", read / 1e6, _ROWS * live / 1e6, "MB", 1 / 1.2, meaning)
    clean()
    (ours,) = race([_decoder(family, _LAYERS)], _LAYERS, overlaps=[True], n=32)
    clean()
    yield against_floor(f"{name}, bandwidth", ours, _ROWS * live, 0.5)
    # Dense attention on so many rows leaves no room for a second layer or step at a time.
    slow = family.peer_is_slow_on_cuda
    caches = [family.peer_cache(_ROWS, _LONG - _STEPS) for _ in range(1 if slow else 2)]
    x = _noise(_ROWS, 1, _HIDDEN)

    def peer_step() -> mx.array:
        out = x
        for cache in caches:
            out = family.peer_layer(cache, out)
        return out

    (peer,) = race([peer_step], len(caches), [False] if slow else [True, False], rounds=3, n=4)
    yield compare(name, ours, peer, 1, meaning=f"faster than {family.host}", cuda_only=slow)


def _chunk(family: _Family, n_held: int) -> Callable[[], None]:
    cache, inputs = family.cache(1, 1, n_held), family.inputs(1, _NEW)

    def call() -> None:
        mx.eval(family.layer(step := cache.prepare(_NEW), 0, inputs))
        step.drop()

    return call


def _prefill(make: Callable[[], _Family]) -> Iterator[Result]:
    family = make()
    for n_held in _MOST_HELD, _HELD:
        name = f"{family.name}, {_NEW:,} tokens on {size_name(n_held)}"
        used, limit = _temporaries(ours := _chunk(family, n_held)) / 1e6, _MOST_TEMPORARIES / 1e6
        yield Result(f"{name}, temporaries", used, limit, "MB", 1, "within 2 GB")
    # While other suites warm up, there is no room for the peer's tens of gigabytes of scores.
    cache, x = family.peer_cache(1, _HELD // (8 if MODE == "warm" else 1)), _noise(1, _NEW, _HIDDEN)

    def peer() -> None:
        mx.eval(family.peer_layer(cache, x))
        pooled = getattr(cache, "index_block_keys", None)
        cache.trim(_NEW)
        if pooled is not None:  # A trim drops these, where the next chunk of a prompt has them.
            cache.index_block_keys, cache.index_block_ratio = pooled[:, :, : -_NEW // 4], 4

    times = (1e3 * s for s in seconds(ours, peer, n=3))
    how = family.prefill_target, f"faster than {family.host}"
    yield Result(name, *times, "ms", *how, cuda_only=family.peer_is_slow_on_cuda)


def run() -> Iterator[Result]:
    for work, family in share([(w, f) for w in (_decoding, _prefill) for f in (_Qwen, _DeepSeek)]):
        clean()
        yield from work(family)
