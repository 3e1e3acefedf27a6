"""How long a new process waits for its first cache, and for a server's warming."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from harness import Result, repeats, sized

_SECONDS_ALLOWED = 3
_PROGRAM = """
import json, sys, time
start = time.perf_counter()
import mlx.core as mx
from kvcache import KVCache, Pool
from kvcache.step.warm import warm
shape = {"n_layers": int(sys.argv[1]), "n_kv_heads": 8, "head_dim": 128}
cache = KVCache(**shape, reserve=256)
mx.eval(cache.state)
found = {"made": time.perf_counter() - start, "target": cache.target}
queries, keys = (mx.ones((1, heads, 1, 128), mx.bfloat16) for heads in (32, 8))
mx.eval(cache.attend(0, queries, keys, keys))
found["attended"] = time.perf_counter() - start
if sys.argv[2] == "warm":
    pooled, _ = Pool(**shape, max_bytes="64MB").open()
    found["warming"] = warm(lambda: pooled.attend(0, queries, keys, keys))
print(json.dumps(found))
"""


def _process(folder: str, then: str = "stop") -> dict[str, Any]:
    command = [sys.executable, "-c", _PROGRAM, str(sized(32, 2)), then]
    environment = os.environ | {"KVCACHE_CACHE_DIR": folder, "KVCACHE_TARGET": ""}
    return json.loads(subprocess.check_output(command, env=environment))


def run():
    with tempfile.TemporaryDirectory() as folder:
        first = _process(folder, "warm")
        later = sorted((_process(folder) for _ in range(repeats(3))), key=lambda own: own["made"])
    median = later[len(later) // 2]
    details = {
        "first_process_s": first["made"],
        "first_warming": first["warming"],
        "first_attend_s": median["attended"],
        "target": median["target"],
    }
    name = f"A second process's first cache (the first took {first['made']:.1f} s)"
    yield Result(name, median["made"], _SECONDS_ALLOWED, "s", 1, "within the time allowed", details)
