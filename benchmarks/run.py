"""Run the benchmarks, each suite in a process of its own, and write their rows to results.json."""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

SUITES = [
    "recomputed",
    "append",
    "attention",
    "prefill",
    "families",
    "latent",
    "model",
    "pool",
    "first_use",
]
WARMERS = {"families": 7, "attention": 2}
"""Processes among which --warm divides the cases that a suite passes through harness.share()."""


def _run_suite(name: str, rows: Path) -> None:
    """In the suite's own process. Each row is saved at once, so that a crash loses no other."""
    import harness
    import mlx.core as mx

    about = {
        "device": str(mx.device_info().get("device_name", "CPU")),
        "mode": harness.MODE,
        "mlx": mx.__version__,
        "mlx-lm": version("mlx-lm"),
    }
    found: dict[str, Any] = {"about": about, "rows": []}
    for row in importlib.import_module(f"suite_{name}").run():
        found["rows"].append(dataclasses.asdict(row))
        rows.write_text(json.dumps(found))
        target = "" if row.target is None else f"target {row.target:.3g} {row.verdict}"
        print(
            f"{row.name:56} {row.ours:9.1f} {row.peer:9.1f} {row.unit:3} {row.ratio:6.2f}x "
            f"{row.meaning}{' (CUDA only)' * row.cuda_only} {target}",
            flush=True,
        )


def _spawn(name: str, mode: str | None, limit: float, part: str = "0/1") -> dict[str, Any]:
    environment = os.environ | {"KVCACHE_BENCH": mode or "", "KVCACHE_BENCH_PART": part}
    output = subprocess.DEVNULL if mode == "warm" else None
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        command = [sys.executable, __file__, "--only", name, "--rows", str(rows)]
        try:
            done = subprocess.run(command, env=environment, stdout=output, timeout=limit)
            failure = f"exit status {done.returncode}" if done.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {limit:g} s"
        found = json.loads(rows.read_text()) if rows.exists() else {"rows": []}
    return found | {"failure": failure, "seconds": round(time.perf_counter() - start, 1)}


def _warm(names: list[str], limit: float) -> None:
    counts = {name: WARMERS.get(name, 1) for name in names}
    jobs = [(name, f"{i}/{n}") for name, n in counts.items() for i in range(n)]
    with ThreadPoolExecutor(len(jobs)) as threads:
        ends = threads.map(lambda job: _spawn(job[0], "warm", limit, job[1]), jobs)
        for (name, part), end in zip(jobs, ends, strict=True):
            print(f"Warmed {name} {part}: {end['failure'] or end['seconds']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SUITES, default=SUITES, help="other suites' rows are kept")
    add("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    add("--tiny", action="store_true", help="sizes that only show that it works, as on a CPU")
    add("--warm", type=float, metavar="SECONDS", help="first compile all suites side by side")
    add("--limit", type=float, default=900, metavar="SECONDS", help="the most for one suite")
    add("--rows", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rows:
        return _run_suite(args.only[0], args.rows)

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    if args.warm:
        _warm(args.only, args.warm)
    for name in tqdm(args.only, "Suites", disable=None):
        tqdm.write(f"\n{name:56} {'kvcache':>9} {'peer':>9}")
        results[name] = _spawn(name, "tiny" if args.tiny else None, args.limit)
        path.write_text(json.dumps(results, indent=1))
    print(f"\nWrote {path}:", ", ".join(f"{n} {results[n]['seconds']} s" for n in args.only))
    if failed := [f"{n} ({results[n]['failure']})" for n in args.only if results[n]["failure"]]:
        sys.exit(f"These suites did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
