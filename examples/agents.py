"""Agents branch from one long prompt, and a conversation survives an edit and a restart.

A pool computes each start of a prompt once. `python -m kvcache serve --disk FOLDER` does the same
for agents that talk to it over HTTP.
"""

import tempfile

import mlx.core as mx
from toy_model import SHAPE, ToyModel

from kvcache import Pool

mx.random.seed(0)
model = ToyModel()
system = list(b"You are one of a team of agents that review a change to a program. " * 8)


def start(folder: str) -> Pool:
    return Pool(**SHAPE, window=[None, 64], max_bytes="4 MiB", disk=folder, weights="toy, seed 0")


def ask(pool: Pool, name: str, prompt: list[int]) -> list[int]:
    cache, n_reused = pool.open(prompt, reserve=12)
    history = prompt + model.generate(prompt[n_reused:], cache, 12)
    pool.release(cache, history[:-1])  # The last token has not been fed.
    print(f"{name:26} reused {n_reused:3} of {len(prompt)} tokens")
    return history


with tempfile.TemporaryDirectory() as folder:
    pool = start(folder)
    tasks = {
        "tester": b"Find missing tests.",
        "editor": b"Fix the wording.",
        "profiler": b"Time it.",
    }
    histories = {name: ask(pool, name, system + list(task)) for name, task in tasks.items()}
    ask(pool, "tester, second turn", histories["tester"] + list(b"Write them in C."))
    edited = ask(pool, "tester, that turn edited", histories["tester"] + list(b"Write them in Go."))
    pool.close()  # A normal exit would write to the folder too.

    pool = start(folder)
    prompt = edited + list(b"Now run them.")
    resumed = ask(pool, "tester, after a restart", prompt)
    pool.close()

from_scratch = ask(
    Pool(**SHAPE, window=[None, 64], max_bytes="4 MiB"), "with nothing stored", prompt
)
print("The replies are", "the same." if resumed == from_scratch else "different.")
