"""A decoding loop with no mlx-lm and no download. The attend() call is in toy_model.py."""

import mlx.core as mx
from toy_model import SHAPE, ToyModel

from kvcache import KVCache

mx.random.seed(0)
model = ToyModel()
cache = KVCache(**SHAPE, capacity=256, window=[None, 16])

tokens = model.generate(list(b"Hello"), cache, 48)
print("Generated:", tokens)

# The second layer's ring has wrapped, and a trim is exact all the same.
cache.trim(8)
again = model.generate(tokens[-9:-8], cache, 8)
print("The last 8 again after trim(8):", again, "(same)" if again == tokens[-8:] else "(DIFFERENT)")
print(cache)
