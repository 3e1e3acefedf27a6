"""A tiny transformer with random weights, for the examples that download nothing."""

import mlx.core as mx
import mlx.nn as nn

from kvcache import KVCache

VOCABULARY, WIDTH, QUERY_HEADS = 256, 128, 4
SHAPE = {"n_layers": 2, "n_kv_heads": 2, "head_dim": 32}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.project = nn.Linear(WIDTH, (QUERY_HEADS + 2 * SHAPE["n_kv_heads"]) * SHAPE["head_dim"])
        self.rope = nn.RoPE(SHAPE["head_dim"])
        self.out = nn.Linear(QUERY_HEADS * SHAPE["head_dim"], WIDTH)

    def __call__(self, x: mx.array, cache: KVCache, index: int, offsets: mx.array) -> mx.array:
        heads = mx.unflatten(self.project(self.norm(x)), -1, (-1, SHAPE["head_dim"])).swapaxes(1, 2)
        queries, keys, values = mx.split(heads, [QUERY_HEADS, -SHAPE["n_kv_heads"]], axis=1)
        queries, keys = self.rope(queries, offset=offsets), self.rope(keys, offset=offsets)
        attended = cache.attend(index, queries, keys, values)  # Stores, then attends.
        return x + self.out(attended.swapaxes(1, 2).flatten(2))


class ToyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = [Layer() for _ in range(SHAPE["n_layers"])]
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def next_token(self, tokens: list[int], cache: KVCache) -> int:
        """Feed `tokens`, and give the most likely one to follow."""
        x, offsets = self.embed(mx.array([tokens])), mx.array(cache.offsets)
        for index, layer in enumerate(self.layers):
            x = layer(x, cache, index, offsets)
        return int(self.head(x[0, -1]).argmax())

    def generate(self, tokens: list[int], cache: KVCache, n: int) -> list[int]:
        """Feed `tokens` and give `n` more. The last of them has not been fed."""
        made = [self.next_token(tokens, cache)]
        while len(made) < n:
            made.append(self.next_token(made[-1:], cache))
        return made
