"""A decoding step at 64K tokens, for each way that models attend: in the engine, and attached.

Heads, windows and the order of layers are the real models'. The hidden size and the MLPs are
small, so the cache and its Python weigh more than they would with real weights.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from harness import (
    MODE,
    K,
    Result,
    clean,
    copy_bandwidth,
    decoding_ms,
    in_turns,
    memory_budget,
    share,
    sized,
)
from mlx.utils import tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

import kvcache.lm
from kvcache.lm.driver import Copies, Driver

_LENGTH = sized(64 * K, 128)
_SHORT = sized(256, 64)  # Where stock takes as long on so few tokens, the host is the limit.
_ROOM = sized(200, 32)  # Decoding starts this far below the length, and stays below it.
_SMALL = {
    "hidden_size": sized(1024, 64),
    "intermediate_size": 128,
    "vocab_size": 256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128 * K,
}


def _heads(n_heads: int, n_kv_heads: int, head_dim: int) -> dict[str, int]:
    return {"num_attention_heads": n_heads, "num_key_value_heads": n_kv_heads, "head_dim": head_dim}


# The name, mlx-lm's module, the layers, after how many their order repeats, and the rest.
FAMILIES: list[tuple[str, str, int, int, dict[str, Any]]] = [
    ("Llama 3 8B", "llama", 32, 1, _heads(32, 8, 128)),
    ("gpt-oss-20b", "gpt_oss", 24, 2, _heads(64, 8, 64)),
    ("Gemma 2 2B", "gemma2", 26, 1, _heads(8, 4, 256)),
    (
        "Gemma 4 31B",
        "gemma4_text",
        60,
        6,
        _heads(32, 16, 256)
        | {
            "global_head_dim": 512,
            "num_global_key_value_heads": 4,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "sliding_window_pattern": 6,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    ("GLM-4.7-Flash", "glm4_moe_lite", 47, 1, {"first_k_dense_replace": 47}),
    (
        "StableLM 2 1.6B",
        "stablelm",
        24,
        1,
        _heads(*sized((32, 32), (2, 2)), 64)
        | {
            "hidden_size": sized(2048, 128),  # It has no head size of its own.
            "rope_theta": 10000,
            "use_qkv_bias": True,
            "partial_rotary_factor": 0.25,
            "layer_norm_eps": 1e-5,
        },
    ),
    (
        "Qwen3.5-35B-A3B",
        "qwen3_5",
        40,
        4,
        _heads(16, 2, 256) | {"linear_num_value_heads": 32, "linear_key_head_dim": 128},
    ),
]
Samples = dict[int, tuple[int, mx.array, mx.array]]


def build(model_type: str, n_layers: int, settings: dict[str, Any], weights: Any = None) -> Any:
    module = importlib.import_module(f"mlx_lm.models.{model_type}")
    config = _SMALL | settings | {"model_type": model_type, "num_hidden_layers": n_layers}
    model = module.Model(module.ModelArgs.from_dict(config))
    if model_type == "gpt_oss":  # It has no setting for layers without experts.
        for layer in model.layers:
            layer.mlp = nn.Linear(config["hidden_size"], config["hidden_size"])
    model.update(weights or tree_map(lambda w: w.astype(mx.bfloat16), model.parameters()))
    model.eval()
    return model


def sample_tokens(model: Any) -> Samples:
    """For each attention layer: how many tokens it keeps, and one token's key and value."""
    caches = make_prompt_cache(model)
    model(mx.array([[1]]), cache=caches)
    return {
        i: (getattr(c, "max_size", _LENGTH), c.keys[:, :, :1], c.values[:, :, :1])
        for i, c in enumerate(caches)
        if isinstance(c, KVCache | RotatingKVCache)
    }


def _held_bytes(tokens: Samples, more: int = 0) -> int:
    return sum(min(n + more, _LENGTH) * (k.nbytes + v.nbytes) for n, k, v in tokens.values())


def fill(caches: list[Any], tokens: Samples, length: int) -> list[Any]:
    """With noise, which is quicker than a real prefill."""
    noise, ours = {}, getattr(caches[0], "model_cache", None)
    for i, (_, *token) in tokens.items():
        shapes = [(*x.shape[:2], length, x.shape[3]) for x in token]
        for shape in set(shapes) - noise.keys():
            noise[shape] = mx.random.normal(shape, mx.bfloat16)
        if ours is None:
            mx.async_eval(caches[i].update_and_fetch(*map(noise.get, shapes)))
        else:
            ours.kv.append(caches[i].index, *map(noise.get, shapes))
    if ours is not None:
        ours.hold_state(ours.slots)
    return caches


def decoder(model: Any, tokens: Samples, length: int = _LENGTH) -> Callable[[], Any]:
    caches = fill(make_prompt_cache(model), tokens, length - _ROOM)
    return generate_step(mx.array([1]), model, prompt_cache=caches, max_tokens=-1).__next__


def _engine_steps(driver: Driver, tokens: Samples) -> Iterator[Any]:
    """As the engine decodes one greedy row: each pass is built while the one before it runs."""
    cache, token = driver.new_cache(), mx.array([[1]], mx.uint32)
    fill(cache.as_list(), tokens, _LENGTH - _ROOM)
    while True:
        sent, token = token, mx.argmax(cache.forward(token), axis=-1)
        mx.async_eval(token)
        yield sent.item()


def _family(
    name: str, model_type: str, n_layers: int, period: int, settings: dict[str, Any]
) -> Iterator[Result]:
    clean()
    fitting = (
        memory_budget() // 4 // _held_bytes(sample_tokens(build(model_type, period, settings)))
    )
    n_layers = min(n_layers, max(fitting if MODE == "real" else 1, 1) * period)
    stock = build(model_type, n_layers, settings)
    mx.eval(weights := stock.parameters())
    tokens = sample_tokens(stock)
    pool_bytes = int(1.05 * _held_bytes(tokens, K)) + 2**26
    driver = Driver(
        build(model_type, n_layers, settings, weights), {}, {"max_bytes": pool_bytes}, Copies(0)
    )
    uncaptured = driver.why_uncaptured()
    kvcache.lm.attach(model := build(model_type, n_layers, settings, weights))
    ways = {"engine": _engine_steps(driver, tokens).__next__, "attached": decoder(model, tokens)}
    decoders = *ways.values(), decoder(stock, tokens), decoder(stock, tokens, _SHORT)
    *ours, peer, short = in_turns(*(partial(decoding_ms, each) for each in decoders), rounds=7)
    on_cuda = mx.cuda.is_available()  # Stock attention there is slow at several of these shapes.
    for way, own in zip(ways, ours, strict=True):
        details = {"family": name, "way": way, "layers": n_layers, "uncaptured": uncaptured}
        details["peer_short_ms"] = short
        details["floor_ms"] = _held_bytes(tokens) / copy_bandwidth() * 1e3
        yield Result(f"{name}, {way}", own, peer, "ms", details=details, cuda_only=on_cuda)


def run() -> Iterator[Result]:
    for family in share(FAMILIES):
        yield from _family(*family)
