"""Beam search on an attached model. The beams share the pages of all that they have in common."""

import sys
from typing import Any

import mlx.core as mx
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache

import kvcache.lm


def beam_search(model: Any, prompt: list[int], width: int, n_tokens: int) -> list[list[int]]:
    """The `width` continuations that the search ends with, the likeliest first."""
    caches, inputs = make_prompt_cache(model), mx.array([prompt])
    beams: list[list[int]] = [[]]
    scores = mx.zeros((1, 1))
    for _ in range(n_tokens):
        logits = model(inputs, cache=caches)[:, -1].astype(mx.float32)
        totals = (scores + logits - mx.logsumexp(logits, axis=-1, keepdims=True)).flatten()
        best = mx.argsort(-totals)[:width]
        parents, tokens = mx.divmod(best, logits.shape[1])
        caches = kvcache.lm.fork(caches, parents)
        beams = [[*beams[i], t] for i, t in zip(parents.tolist(), tokens.tolist(), strict=True)]
        inputs, scores = tokens[:, None], totals[best][:, None]
    return beams


if __name__ == "__main__":
    model, tokenizer = load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
    print(kvcache.lm.attach(model, max_bytes="64MB"))
    for beam in beam_search(model, tokenizer.encode("The capital of France"), 3, 6):
        print(repr(tokenizer.decode(beam)))
