"""The host's instructions for building one 32-layer decoding step, counted by callgrind.

Nothing is evaluated, and each launch is one `mx.depends` node, so this needs no GPU and gives the
same count on a busy machine. The models are narrow, since building a graph costs the same at any
width. Needs valgrind.
"""

import gc
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from result import Result

_LAYERS, _HISTORY, _STEPS = 32, 140, 16  # So many steps include one that takes a new block.
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "hidden_size": 64}
_MODELS = {
    "Llama": ("llama", _HEADS),
    "Qwen3.5": ("qwen3_5", _HEADS | {"linear_num_value_heads": 2, "linear_num_key_heads": 2}),
}
_MOST = {"Llama, attached": 1.08, "Qwen3.5, attached": 1.05, "engine": 0.5}
_MOST_CALLS = {"metal": 6, "ops": 12}


def _stub_launches() -> None:
    import mlx.core as mx

    import kvcache.targets

    @cache
    def zeros(shapes: Any, dtypes: Any) -> list[mx.array]:
        mx.eval(made := [*map(mx.zeros, shapes, dtypes)])
        return made

    def launch(inputs: Any, output_shapes: Any, output_dtypes: Any, **_: Any) -> Any:
        return mx.depends(zeros((*output_shapes,), (*output_dtypes,)), inputs)

    mx.fast.metal_kernel = lambda *_, **__: launch
    kvcache.targets.available = lambda name: name != "cuda"
    kvcache.targets._failures = defaultdict(lambda: None)


def _unevaluated(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    with mock.patch("mlx.core.eval"), mock.patch("mlx.core.async_eval"):
        forward(*args, **kwargs)


def _decoders(model_type: str, settings: dict[str, Any]) -> Iterator[tuple[str, Callable[[], Any]]]:
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from suite_families import build

    from kvcache.lm import attach
    from kvcache.lm.driver import Copies, Driver

    prompt, token = mx.zeros((1, _HISTORY), mx.uint32), mx.zeros((1, 1), mx.uint32)
    pool = {"max_bytes": "64MB"}
    for way, options in ("stock", None), ("attached", {}), ("attached, pooled", pool):
        model = build(model_type, _LAYERS, settings)
        if options is not None:
            attach(model, target="metal", **options)
        caches = make_prompt_cache(model)
        _unevaluated(model, prompt, cache=caches)
        yield way, lambda model=model, caches=caches: model(token, cache=caches)
    driver = Driver(build(model_type, _LAYERS, settings), {"target": "metal"}, pool, Copies(0))
    assert not driver.why_uncaptured()
    batch = driver.new_cache()
    _unevaluated(batch.forward, prompt, n_logits=0)
    yield "engine, captured and pooled", lambda: batch.forward(token)


def _calls_per_layer(target: str) -> float:
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from suite_families import build

    import kvcache.lm

    def calls(n_layers: int) -> int:
        model, made = build("llama", n_layers, _HEADS), []
        kvcache.lm.attach(model, target=target)
        caches, package = make_prompt_cache(model), str(Path(kvcache.__file__).parent)
        for n_tokens in 8, 1, 1:
            model(mx.zeros((1, n_tokens), mx.uint32), cache=caches)
        sys.setprofile(lambda frame, event, _: event == "call" and made.append(frame.f_code))
        model(mx.zeros((1, 1), mx.uint32), cache=caches)
        sys.setprofile(None)
        return sum(code.co_filename.startswith(package) for code in made)

    _, fewer, more = map(calls, (4, 4, 8))  # The first fills what is cached.
    return (more - fewer) / 4


def _under_callgrind() -> None:
    """Each os.getppid() makes callgrind write out what it has counted since the last."""
    import mlx.core as mx

    resource.setrlimit = lambda *_: None  # mlx-lm sets one, which valgrind refuses.
    _stub_launches()
    calls = {target: _calls_per_layer(target) for target in _MOST_CALLS}
    steps = {
        f"{name}, {way}": step for name, model in _MODELS.items() for way, step in _decoders(*model)
    }
    mx.eval = mx.async_eval = lambda *_: None
    for step in steps.values():
        for _ in range(3):
            step()
    gc.collect()
    gc.freeze()
    subprocess.run(
        ["callgrind_control", "-i", "on", str(os.getpid())], check=True, capture_output=True
    )
    for step in steps.values():
        os.getppid()
        for _ in range(_STEPS):
            step()
    os.getppid()
    print(json.dumps([list(steps), calls]), flush=True)
    os._exit(0)  # Nobody needs the graphs taken apart.


def run() -> Iterator[Result]:
    if not shutil.which("valgrind"):
        print("Instructions are not counted: valgrind is not installed.")
        return
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--instr-atstart=no",
            "--dump-before=getppid",
            f"--callgrind-out-file={folder}/out",
        ]
        command = ["valgrind", "-q", "--tool=callgrind", *flags, sys.executable, __file__]
        quiet = os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        names, calls = json.loads(subprocess.check_output(command, env=quiet).splitlines()[-1])
        dumps = [Path(folder, f"out.{i + 2}").read_text() for i in range(len(names))]
    totals = (
        int(re.findall(r"^(?:summary|totals): (\d+)", dump, re.MULTILINE)[0]) for dump in dumps
    )
    counts = {name: total / _STEPS / 1e6 for name, total in zip(names, totals, strict=True)}
    for name, count in counts.items():
        if not name.endswith("stock"):
            stock = counts[f"{name.partition(',')[0]}, stock"]
            most = _MOST.get("engine" if "engine" in name else name)
            meaning = "fewer instructions than mlx-lm"
            yield Result(name, count, stock, "M instructions", most and 1 / most, meaning)
    for target, count in calls.items():
        name = f"Calls per attached layer, on {'ops' if target == 'ops' else 'the kernels'}"
        yield Result(name, count, _MOST_CALLS[target], "calls", 1, "of the target")


if __name__ == "__main__":
    _under_callgrind()
