"""The server on random weights of real sizes: drafts, seeds, and a stream beside a restore.

For drafts, each pass's logits are bent to a script: a recorded session from $KVCACHE_RECORDINGS, or
tokens that never repeat. Both sides are the same server, with the prompts already stored.
"""

import contextlib
import dataclasses
import gc
import importlib
import itertools
import json
import queue
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import recorded
from harness import MODE, K, Result, clean, in_turns, repeats, share, sized
from mlx.utils import tree_map
from recorded import Turn
from tokenizers import Tokenizer, models

from kvcache.engine import events, timing
from kvcache.engine.batches import RunningBatch
from kvcache.engine.costs import Costs
from kvcache.engine.request import Request
from kvcache.engine.sequence import Sequence
from kvcache.lm.batch_caches import BatchCache

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from local_server import Client, finish, save_tiny_model, server_thread

_COMMON = {"max_position_embeddings": 2**18, "num_key_value_heads": sized(8, 1)}
_COMMON |= {"num_attention_heads": sized(32, 2)}
# Outside Metal, mlx-lm runs Qwen3.5's recurrence token by token in Python. LFM2's is a convolution.
MODELS: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "num_hidden_layers": 32 if MODE == "real" else 1,
        "hidden_size": sized(4096, 32),
        "intermediate_size": sized(14336, 32),
        "vocab_size": sized(128_256, 256),
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    },
    "LFM2 2.6B": {
        "model_type": "lfm2",
        "num_hidden_layers": 30 if MODE == "real" else 3,
        "full_attn_idxs": [2, 5, 9, 13, 17, 21, 24, 27] if MODE == "real" else [2],
        **dict.fromkeys(["hidden_size", "block_dim"], sized(2048, 32)),
        "block_ff_dim": sized(10752, 32),
        "vocab_size": sized(65_536, 256),
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}
STREAMS, CONTEXT = 4, sized(16 * K, 64)
RECORDED, NOVEL = (600, 120) if MODE == "real" else (12, 6)  # tokens of each stream's replies
NO_DRAFTS = {"num_draft_tokens": 0}
_COUNTS = "decode_passes_total", "accepted_tokens_total"
_ANY_WIDTH = {"tokens": [1, 128], "passes": [1.1, 2]}
Streams = list[list[Turn]]


def random_model(config: dict[str, Any]) -> Any:
    def like(old: mx.array) -> mx.array:
        mx.eval(new := mx.random.normal(old.shape, dtype) * 0.02 + (old.ndim == 1))
        return new

    dtype, module = sized(mx.bfloat16, mx.float32), f"mlx_lm.models.{config['model_type']}"
    code = importlib.import_module(module)
    model = code.Model(code.ModelArgs.from_dict(_COMMON | config))
    model.update(tree_map(like, model.parameters()))
    return model.eval()


def time_passes(server: Any) -> None:
    """As the server does when it loads a model, but only now that the device is quiet."""
    gc.freeze()  # The command does so too.
    loaded = server.engine.models.loaded
    loaded.costs = Costs(**timing.measure(loaded.drivers[0], batches=True))


@contextlib.contextmanager
def served(config: dict[str, Any], *flags: Any) -> Iterator[Any]:
    """The folder holds only a tokenizer that matters, with a word for each token."""
    loading = patch("kvcache.lm.loading.load_weights", lambda *_: random_model(config))
    untimed = patch.object(timing, "costs_of", lambda *_: Costs(**_ANY_WIDTH))
    with tempfile.TemporaryDirectory() as name, loading, untimed:
        folder = save_tiny_model(Path(name, "model"), "llama")
        words = {f"w{i}": i for i in range(config["vocab_size"])} | {"<end>": config["vocab_size"]}
        Tokenizer(models.WordLevel(words, "<end>")).save(str(folder / "tokenizer.json"))
        with server_thread("--model", folder, *flags) as server:
            yield server
            for pool in server.engine.models.budget.pools():
                pool.clear()  # Or it would all be written.
    gc.unfreeze()
    clean()


def _name(prompt: Any) -> tuple[int, ...]:
    return len(prompt), *prompt[-60:]


@contextlib.contextmanager
def scripted(streams: Streams) -> Iterator[None]:
    """A reply's prompt tells which script is its own."""
    scripts = {
        _name(turn.history): turn.history + turn.reply + [0] * 64
        for turn in itertools.chain(*streams)
    }
    step, prefill, forward = RunningBatch.step, Sequence.prefill, BatchCache.forward
    rows: list[Sequence] = []
    on_device: dict[Any, mx.array] = {}

    def script(row: Sequence) -> mx.array:
        if (key := _name(row.request.tokens)) not in on_device:
            on_device[key] = mx.array(scripts[key])
        return on_device[key]

    def bent(cache: BatchCache, *args: Any, **kwargs: Any) -> mx.array | None:
        if (logits := forward(cache, *args, **kwargs)) is None:
            return None
        _, n, vocabulary = logits.shape
        ends = zip(rows, cache.offsets, strict=True)
        wanted = mx.stack([script(row)[end - n + 1 : end + 1] for row, end in ends])
        return mx.where(wanted[..., None] == mx.arange(vocabulary), 1e4, logits)

    def stepping(batch: RunningBatch) -> None:
        rows[:] = batch.rows
        step(batch)

    def prefilling(sequence: Sequence, stop: int) -> mx.array | None:
        rows[:] = [sequence]
        return prefill(sequence, stop)

    with (
        patch.object(BatchCache, "forward", bent),
        patch.object(RunningBatch, "step", stepping),
        patch.object(Sequence, "prefill", prefilling),
    ):
        yield


def recorded_streams(vocabulary: int) -> Streams:
    """Each starts at another part of a session, and its history grows from CONTEXT tokens."""
    turns = [turn for path in recorded.paths() for turn in recorded.turns(path, 2**30)]
    streams: Streams = [[] for _ in range(STREAMS)] if turns else []
    for i, stream in enumerate(streams):
        own = turns[len(turns) * (2 * i + 1) // (2 * STREAMS) :]
        start, n_left = max(len(own[0].history) - CONTEXT, 0), RECORDED
        for history, reply in own:
            if n_left > 1 and len(history) < start + 2 * CONTEXT:
                parts = history[start:], reply[:n_left]
                stream.append(Turn(*([token % vocabulary for token in part] for part in parts)))
                n_left -= len(stream[-1].reply)
    return streams


def novel_streams(vocabulary: int) -> Streams:
    n_prompt = sized(2 * K, 16)
    texts = [random.Random(i).sample(range(vocabulary), n_prompt + NOVEL) for i in range(STREAMS)]
    return [[Turn(text[:n_prompt], text[n_prompt:])] for text in texts]


def decode(client: Client, streams: Streams, at_once: int, most: int, **more: Any) -> float:
    """Milliseconds for each token of all replies."""

    def converse(turns: list[Turn]) -> int:
        for history, reply in turns:
            body = {"prompt": history, "max_tokens": min(len(reply), most), "stream": True} | more
            with contextlib.closing(client.send(body)) as connection:
                lines = connection.getresponse().read().splitlines()
            chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
            text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
            assert [int(word) for word in text.split("w")[1:]] == reply[:most], (text, reply[:most])
        return sum(len(reply[:most]) for _, reply in turns)

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        n_tokens = sum(threads.map(converse, streams))
    return 1e3 * (time.perf_counter() - start) / n_tokens


def rehearse(client: Client, streams: Streams) -> None:
    """Store the prompts, and make the traces of both sides."""
    with scripted(streams):
        decode(client, streams, 1, 8, **NO_DRAFTS)
        decode(client, streams, STREAMS, 40, **NO_DRAFTS)
        for at_once in 1, STREAMS:
            decode(client, streams, at_once, RECORDED // 4)


def drafts(name: str, server: Any, kind: str, streams: Streams, target: float) -> Iterator[Result]:
    """Sides that make the same passes differ by less than the host varies, so they take 3 turns."""
    client, rounds = Client(server.port), repeats(3 if target < 1 else 1)
    for at_once in 1, STREAMS:
        side = partial(decode, client, streams, at_once, RECORDED)
        with scripted(streams):
            table = []
            for _ in range(rounds):
                before, ours, after = client.metrics(), side(), client.metrics()
                table.append((ours, side(**NO_DRAFTS)))
        ours, peer = map(statistics.median, zip(*table, strict=True))
        details = {key: after[key] - before[key] for key in _COUNTS} | {"rounds": table}
        details["tokens"] = sum(len(turn.reply) for turn in itertools.chain(*streams))
        details["costs"] = dataclasses.asdict(server.engine.models.loaded.costs)
        row = f"Drafts, {name}, {kind}, {at_once} at a time"
        yield Result(row, ours, peer, "ms", target, "faster than without drafts", details)


def first_token_ms(client: Client, prompt: list[int], **more: Any) -> float:
    start = time.perf_counter()
    assert finish(client.send({"prompt": prompt, "max_tokens": 1} | more)).status == 200
    return 1e3 * (time.perf_counter() - start)


def seeded(name: str, client: Client, rounds: int) -> Result:
    prompt, salts = (
        [n % 200 for n in range(sized(8 * K, 40))],
        map(str, itertools.count(rounds * 100)),
    )
    ours, peer = in_turns(
        lambda: first_token_ms(client, prompt, cache_salt=next(salts), seed=1),
        lambda: first_token_ms(client, prompt, cache_salt=next(salts)),
        rounds=rounds,
    )
    return Result(
        f"A first prefill of 8K with a seed, {name}",
        ours,
        peer,
        "ms",
        1 / 1.1,
        "of the speed without one",
    )


def long_turn(name: str, client: Client, history: list[int]) -> Result:
    def turn(**more: Any) -> float:
        history.extend(history[:20])
        return first_token_ms(client, history, **more | {"max_tokens": 2})

    ours, peer = in_turns(turn, lambda: turn(num_draft_tokens=0))
    return Result(
        f"A turn's first two tokens on 128K, {name}",
        ours,
        peer,
        "ms",
        0.95,
        "of the speed without drafts",
    )


def ask(server: Any, tokens: list[int], max_tokens: int) -> tuple[Any, "queue.SimpleQueue[Any]"]:
    heard: queue.SimpleQueue[Any] = queue.SimpleQueue()
    request = Request(server.engine.models.limits.model, tokens, max_tokens=max_tokens, n_draft=0)
    return server.engine.submit(
        request, lambda event: heard.put((time.perf_counter(), event))
    ), heard


def until(kind: type, heard: Any) -> list[tuple[float, Any]]:
    seen = [heard.get(timeout=300)]
    while not isinstance(seen[-1][1], kind):
        seen.append(heard.get(timeout=300))
    return seen


def longest_gap(name: str, server: Any, stored: list[int]) -> Iterator[Result]:
    """The waiting requests share half of the stream's prompt, and do not fit beside the rest."""
    chance = random.Random(1)
    start = chance.choices(range(200), k=len(stored) // 8)
    shared, n_own = start[: len(start) // 2], int(1.3 * len(stored))
    others = [[*shared, *chance.choices(range(200), k=n_own)] for _ in range(32)]
    stream, heard = ask(server, start, 10**5)
    alone = [until(events.Generated, heard)[-1][0] for _ in range(sized(40, 8))]
    step = 1e3 * statistics.median(np.diff(alone))
    waiting, told = zip(*(ask(server, own, 1) for own in others), strict=True)
    arrived = time.perf_counter()
    time.sleep(0.6)
    began, restored = time.perf_counter(), ask(server, stored, 1)[1]
    (opened, started), *_, (ended, _) = until(events.Finished, restored)
    time.sleep(0.5)
    assert all(own.empty() for own in told), "A request that was to wait has started or failed."
    for generation in (*waiting, stream):
        generation.cancel()
    times = np.array([at for at, _ in until(events.Finished, heard) if arrived < at])
    details = {"from_disk": started.n_from_disk, "restore_s": opened - began, "step_ms": step}
    rows = [
        (f"A stream's longest gap beside a restore of 32K and 32 waiting, {name}", opened, 1),
        ("The same, until the restored request has had its pass and is stored", ended + 0.5, None),
    ]
    for row, end, target in rows:
        gaps = np.diff(times[times < end]) * 1e3
        more = {"longest": np.sort(gaps)[-5:].round(1).tolist(), "median": np.median(gaps)}
        meaning = "within three of its steps"
        yield Result(row, max(gaps), 3 * step, "ms", target, meaning, details | more)


def with_drafts(name: str, more: bool) -> Iterator[Result | None]:
    config, history = MODELS[name], random.Random(0).choices(range(200), k=sized(128 * K, 40))
    work = [("a recorded session", recorded_streams(config["vocab_size"]), 1.5)]
    work += [("no repeats", novel_streams(config["vocab_size"]), 0.97)] * more
    with served(config, "--max-bytes", sized("24GB", "16MB")) as server:
        for _, streams, _ in filter(itemgetter(1), work):
            rehearse(Client(server.port), streams)
        if more:
            long_turn(name, Client(server.port), history)
        yield None
        time_passes(server)
        for kind, streams, target in filter(itemgetter(1), work):
            yield from drafts(name, server, kind, streams, target)
        if more:
            yield long_turn(name, Client(server.port), history)


def beside_others(name: str) -> Iterator[Result | None]:
    """The pool has room for 1.4 times the prompt that is restored."""
    config, stored = MODELS[name], random.Random(2).choices(range(200), k=sized(32 * K, 400))
    width = config["hidden_size"] * _COMMON["num_key_value_heads"] // _COMMON["num_attention_heads"]
    room = int(1.4 * len(stored) * config["num_hidden_layers"] * 2 * width * sized(2, 4))
    streams = novel_streams(config["vocab_size"])
    with (
        tempfile.TemporaryDirectory() as disk,
        served(config, "--disk", disk, "--max-bytes", room) as server,
    ):
        client, (pool,) = Client(server.port), server.engine.models.budget.pools()
        until(events.Finished, ask(server, stored, 1)[1])
        pool.clear(disk=False)
        rehearse(client, streams)
        seeded(name, client, rounds=1)
        until(events.Finished, ask(server, stored[: len(stored) // 8][::-1], 40)[1])
        pool.flush()
        yield None
        time_passes(server)
        yield from longest_gap(name, server, stored)
        pool.clear()
        pool.close()  # From here on there is no disk.
        with scripted(streams):
            decode(client, streams, 1, 2)
        yield seeded(name, client, rounds=3)
        yield from drafts(name, server, "no repeats", streams, 0.97)


def bound_by_the_device(name: str) -> Iterator[Result | None]:
    """On a Mac the products take a prefill's time. On a faster card, only wider ones do."""
    config = MODELS[name]
    wide = {"num_hidden_layers": sized(4, 1), "intermediate_size": 8 * config["intermediate_size"]}
    with served(config | wide, "--max-bytes", sized("2GB", "16MB")) as server:
        seeded(name, client := Client(server.port), rounds=1)
        yield None
        yield seeded(f"{name}, 4 layers with MLPs 8 times as wide", client, rounds=5)


def run() -> Iterator[Result | None]:
    dense, hybrid = MODELS
    cases = [with_drafts(dense, more=False), with_drafts(hybrid, more=True), beside_others(dense)]
    for case in share([*cases, bound_by_the_device(dense)]):
        yield from case
