"""A quarter of Qwen3.6-27B, with its layer shapes and random weights, through generate_step.

Outside Metal, mlx-lm runs the recurrence as a Python loop over the tokens, which would hide what
checkpoints cost. So prefill is also timed with one matrix product in its place, on both sides.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from harness import WARMING, K, Result, clean, decoding_ms, in_turns, seconds, size_name, sized
from mlx.utils import tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3_5
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

import kvcache.lm

_SHORT, _LONG, _EDIT = sized((K // 2, 8 * K, 50), (24, 300, 5))
_WIDER = 12
_CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4 if WARMING else sized(16, 4),
    "full_attention_interval": 4,
    "hidden_size": sized(5120, 32),
    "intermediate_size": sized(17408, 32),
    "vocab_size": sized(248320 // 4, 256),
    "num_attention_heads": sized(24, 2),
    "num_key_value_heads": sized(4, 1),
    "head_dim": sized(256, 32),
    "linear_num_value_heads": sized(48, 2),
    "linear_num_key_heads": sized(16, 1),
    "linear_key_head_dim": sized(128, 16),
    "linear_value_head_dim": sized(128, 16),
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 2**18,
}


def _models() -> tuple[Any, Any]:
    """One with a pool and the default rollback, and a stock one with the same weights."""

    def random(like: mx.array) -> mx.array:
        dtype = sized(mx.bfloat16, mx.float32)
        if like.ndim == 1:
            return mx.ones(like.shape, dtype)
        mx.eval(weight := mx.random.normal(like.shape, dtype) * 0.02)
        return weight

    args = qwen3_5.ModelArgs.from_dict({"model_type": "qwen3_5", "text_config": _CONFIG})
    ours, stock = qwen3_5.Model(args), qwen3_5.Model(args)
    weights = tree_map(random, ours.parameters())
    for model in (ours, stock):
        model.update(weights)
        model.eval()
    report = kvcache.lm.attach(ours, max_bytes=sized("2GB", "4MB"))
    if report.path != "fused" or not report.n_recurrent:
        raise RuntimeError(f"The model does not run as this suite means it to: {report}")
    return ours, stock


def _one_product(q: mx.array, k: mx.array, v: mx.array, *rest: Any, **_: Any) -> tuple[Any, Any]:
    """Has the shapes of gated_delta_update(), and takes less time than any kernel for it."""
    state = rest[4]
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], axis=2).swapaxes(1, 2) for x in (q, k))
    added = v.transpose(0, 2, 3, 1) @ k
    state = added.astype(mx.float32) if state is None else (state + added) / 2
    return (q @ added.swapaxes(2, 3)).swapaxes(1, 2), state


def _steps(model: Any, n_tokens: int) -> Callable[[], Any]:
    """After the prompt's first token."""
    advance = generate_step(mx.arange(n_tokens + 1) % 100, model, max_tokens=-1).__next__
    advance()
    return advance


def _prefill(models: tuple[Any, Any], n_tokens: int, name: str, **more: Any) -> Result:
    clean()
    sides = (lambda model=model: _steps(model, n_tokens) and None for model in models)
    times = (t * 1e3 for t in seconds(*sides, n=31))
    return Result(f"{name}, {size_name(n_tokens)}", *times, "ms", **more)


def _first_token_ms(model: Any, stored: Any, prompt: list[int]) -> float:
    start = time.perf_counter()
    caches, rest = stored.fetch_nearest_cache("model", prompt)
    caches = caches or make_prompt_cache(model)
    tokens = generate_step(mx.array(rest), model, prompt_cache=caches, max_tokens=2)
    reply = [next(tokens)[0]]
    wait = time.perf_counter() - start
    stored.insert_cache("model", prompt + reply + [token for token, _ in tokens], caches)
    return wait * 1e3


def _after_an_edit(models: tuple[Any, Any]) -> Result:
    """Each round has a new prompt, so that no branch is known yet.

    All rounds have the same lengths, since on CUDA stock attention is compiled for each new one.
    """
    first_tokens = itertools.count(100)

    def edited(model: Any, stored: Any) -> float:
        prompt = [next(first_tokens), *(i % 100 for i in range(1, _LONG))]
        _first_token_ms(model, stored, prompt)
        return _first_token_ms(model, stored, prompt[:-_EDIT] + [100] * _EDIT)

    stores = kvcache.lm.PromptCache(), LRUPromptCache(max_size=1)
    sides = [partial(edited, *pair) for pair in zip(models, stores, strict=True)]
    name = f"Hybrid first token after an edit, recurrence as one product, {size_name(_LONG)}"
    return Result(name, *in_turns(*sides, rounds=5), "ms")


def _widen(models: tuple[Any, Any]) -> None:
    """Give all layers one far larger MLP, so that the device bounds a step, as on a Mac."""
    mlp = type(models[0].layers[0].mlp)(
        _CONFIG["hidden_size"], _WIDER * _CONFIG["intermediate_size"]
    )
    mlp.set_dtype(models[0].layers[0].mlp.up_proj.weight.dtype)
    mx.eval(mlp.parameters())
    for model in models:
        for layer in model.layers:
            layer.mlp = mlp


def _decoding(models: tuple[Any, Any], n_tokens: int, name: str) -> Result:
    with patch.object(qwen3_5, "gated_delta_update", _one_product):
        decoders = [_steps(model, n_tokens) for model in models]
    times = in_turns(*(partial(decoding_ms, advance, 8) for advance in decoders), rounds=25)
    return Result(f"{name}, {size_name(n_tokens)}", *times, "ms")


def run() -> Iterator[Result]:
    models = _models()
    yield _prefill(models, _SHORT, "Hybrid prefill", cuda_only=True)
    with patch.object(qwen3_5, "gated_delta_update", _one_product):
        yield _prefill(models, _LONG, "Hybrid prefill, recurrence as one product")
        yield _after_an_edit(models)
    if not mx.metal.is_available():
        _widen(models)
        yield _decoding(models, _SHORT, f"Hybrid model step, MLPs {_WIDER} times as wide")
