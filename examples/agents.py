"""Several agents branch from one long prompt, and a pool computes and stores it only once."""

import mlx.core as mx
from toy_model import SHAPE, ToyModel

from kvcache import Pool

mx.random.seed(0)
model = ToyModel()
pool = Pool(**SHAPE, window=[None, 64], max_bytes="4 MiB")
system = list(b"You are one of a team of agents that review a change to a program. " * 8)


def ask(name: str, prompt: list[int]) -> list[int]:
    cache, n_reused = pool.open(prompt, reserve=12)
    history = prompt + model.generate(prompt[n_reused:], cache, 12)
    pool.release(cache, history[:-1])  # The last token has not been fed.
    print(f"{name:22} reused {n_reused:3} of {len(prompt)} tokens")
    return history


tasks = {"tester": b"Find missing tests.", "editor": b"Fix the wording.", "profiler": b"Time it."}
histories = {name: ask(name, system + list(task)) for name, task in tasks.items()}
for name, history in histories.items():
    ask(f"{name}, second turn", history + list(b"Go on."))
print(pool, pool.stats(), sep="\n")
