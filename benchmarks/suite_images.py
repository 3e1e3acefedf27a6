"""The first token of an agent's tenth turn, each of which has brought a screenshot.

The engine runs Qwen3-VL-4B's shapes with random weights: text by mlx-lm, and images by mlx-vlm's
processor and tower. The time starts with the rendered prompt and its ten PNG files in base64, so
it has all but HTTP and the chat template. One side has nothing stored. The other finds the first
nine turns of that, and brings a tenth of its own.
"""

import functools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
import PIL.Image
from harness import Result, repeats, sized
from mlx.utils import tree_map
from mlx_lm.models import qwen3_vl

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import tiny_vlms
import vlm_checkpoints

from kvcache.engine.engine import Engine
from kvcache.engine.events import Failed, Finished, Generated, Started
from kvcache.engine.request import ModelKey, Request
from kvcache.engine.settings import Settings
from kvcache.lm.text import TextSource, load_text

TURNS, ROUNDS = 10, 3
SCREEN, PATCH = sized((1280, 800), (16, 12)), sized(16, 2)
SYSTEM, MESSAGE = sized((2048, 128), (20, 6))  # tokens
TEXT = {
    **{"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    **{"vocab_size": 151_936, "rope_theta": 5e6, "tie_word_embeddings": True},
    "rope_scaling": {"type": "default", "mrope_section": [24, 20, 20]},
}
VISION = {
    **{"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16},
    **{"out_hidden_size": 2560, "num_position_embeddings": 2304, "patch_size": PATCH},
    "deepstack_visual_indexes": [5, 11, 17],
}


def models() -> tuple[Any, Any]:
    """What load_weights() and load_tower() would give. Saving 8 GB would take most of the run."""
    config = tiny_vlms.config("qwen3_vl", max_position_embeddings=2**18, **sized(TEXT, {}))
    config["vision_config"] |= sized(VISION, {})
    text, whole = qwen3_vl.Model(qwen3_vl.ModelArgs.from_dict(config)), tiny_vlms.of_config(config)

    def drawn(like: mx.array) -> mx.array:
        return mx.random.normal(like.shape, sized(mx.bfloat16, mx.float32)) * 0.02 + (
            like.ndim == 1
        )

    for model in text, whole:
        model.update(tree_map(drawn, model.parameters()))
        model.eval()
    mx.eval(text.parameters(), whole.vision_tower.parameters())
    return text, whole


def screenshot(seed: int) -> str:
    """Flat, with lines of specks that compress about as text does."""
    rng, (width, height) = np.random.default_rng(seed), SCREEN
    specks = (rng.random((height, width)) < 0.3) & (np.arange(height)[:, None] % 24 < 10)
    pixels = np.where(specks[..., None], rng.integers(0, 4, (height, width, 1)) * 50, 240)
    return vlm_checkpoints.url_of(PIL.Image.fromarray(pixels.repeat(3, -1).astype(np.uint8)))


def words(n: int, seed: int) -> str:
    return " ".join(f"w{token}" for token in np.random.default_rng(seed).integers(2, 90, n))


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = vlm_checkpoints.save(Path(name), "qwen3_vl")
        settings = {"patch_size": PATCH, "size": {"shortest_edge": 16, "longest_edge": 2**24}}
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
        engine = Engine(Settings({"max_bytes": sized("12GB", "8MB")}, drafts=False))
        key, found = ModelKey(name), SimpleQueue[Any]()
        text, whole = models()
        with (
            closing(engine),
            mock.patch("kvcache.lm.loading.load_weights", return_value=text),
            mock.patch("kvcache.lm.vlm.loading.load_tower", return_value=whole),
        ):
            engine.load(key)
            client = threading.Thread(target=_client, args=[engine, key, found])
            client.start()
            engine.run()
            client.join()
    if isinstance(result := found.get(), Exception):
        raise result
    yield result


def _client(engine: Engine, key: ModelKey, found: Any) -> None:
    try:
        found.put(measure(engine, key))
    except Exception as error:
        found.put(error)
    finally:
        engine.stop()


def measure(engine: Engine, key: ModelKey) -> Result:
    own = load_text(TextSource(key.model))
    encode = functools.partial(own.tokenizer.encode, add_special_tokens=False)
    urls = [screenshot(turn) for turn in range(TURNS + 1)]
    shown = f"<|vision_start|>{own.processor.marker}<|vision_end|>"
    turns = [f" {words(MESSAGE, turn)} {shown} {words(16, turn)}" for turn in range(TURNS + 1)]

    def first_token(last: int, namespace: int) -> tuple[float, int, int]:
        """The seconds, the tokens reused, and those of the prompt."""
        events, own_turns = SimpleQueue[Any](), [*range(TURNS - 1), last]
        text = words(SYSTEM, 99) + "".join(turns[turn] for turn in own_turns)
        start = time.perf_counter()
        tokens, images = own.processor.prompt(text, [urls[turn] for turn in own_turns], encode)
        request = Request(key, tokens, namespace=namespace, max_tokens=1, images=images)
        engine.submit(request, lambda event: events.put((event, time.perf_counter())))
        seen: dict[type, Any] = {}
        while Finished not in seen:
            event, at = events.get()
            if isinstance(event, Failed):
                raise event.error
            seen[type(event)] = event, at
        engine.rested.wait()
        return seen[Generated][1] - start, seen[Started][0].n_reused, len(tokens)

    rows = []
    for namespace in range(1 + repeats(ROUNDS)):  # The first compiles.
        cold = first_token(TURNS - 1, namespace)
        rows.append((first_token(TURNS, namespace), cold))
    ours, peer = (statistics.median(row[side][0] for row in rows[1:]) * 1e3 for side in (0, 1))
    (_, n_reused, n_tokens), (_, n_cold, _) = rows[-1]
    assert not n_cold
    details = {
        "prompt tokens": n_tokens,
        "reused": n_reused,
        "bytes of a file": len(urls[0]) * 3 // 4,
    }
    name = "First token of a tenth turn with ten screenshots"
    return Result(name, ours, peer, "ms", 5, "sooner than with nothing stored", details)
