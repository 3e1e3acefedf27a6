"""How long a new process waits for its first cache, before and after the machine remembers."""

import json
import os
import subprocess
import sys
import tempfile

from harness import Result, repeats, sized

_SECONDS_ALLOWED = 3
_PROGRAM = """
import json, sys, time
start = time.perf_counter()
import mlx.core as mx
from kvcache import KVCache
cache = KVCache(n_layers=int(sys.argv[1]), n_kv_heads=8, head_dim=128, reserve=256)
mx.eval(cache.state)
made = time.perf_counter()
queries, keys = (mx.ones((1, heads, 1, 128), mx.bfloat16) for heads in (32, 8))
mx.eval(cache.attend(0, queries, keys, keys))
print(json.dumps([made - start, time.perf_counter() - start, cache.target]))
"""


def _process(folder: str) -> tuple[float, float, str]:
    command = [sys.executable, "-c", _PROGRAM, str(sized(32, 2))]
    environment = os.environ | {"KVCACHE_CACHE_DIR": folder, "KVCACHE_TARGET": ""}
    made, attended, target = json.loads(subprocess.check_output(command, env=environment))
    return made, attended, target


def run():
    with tempfile.TemporaryDirectory() as folder:
        first, *later = (_process(folder) for _ in range(1 + repeats(3)))
    made, attended, target = sorted(later)[len(later) // 2]
    details = {"first_process_s": first[0], "first_attend_s": attended, "target": target}
    name = f"A second process's first cache (the first took {first[0]:.1f} s)"
    yield Result(name, made, _SECONDS_ALLOWED, "s", 1, "within the time allowed", details)
