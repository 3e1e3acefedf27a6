"""Run the benchmarks, each suite in a process of its own, and write their rows to results.json."""

import argparse
import dataclasses
import faulthandler
import importlib
import json
import os
import signal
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
    "hybrid",
    "pool",
    "first_use",
    "server",
    "disk",
    "disk_counts",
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
    suite = importlib.import_module(f"suite_{name}")
    faulthandler.register(signal.SIGTERM, chain=True)  # A suite that is stopped says where it was.
    if not sys.stdin.readline():  # Its turn has come, unless the runner has gone.
        return
    for row in suite.run():
        found["rows"].append(dataclasses.asdict(row))
        rows.write_text(json.dumps(found))
        target = "" if row.target is None else f"target {row.target:.3g} {row.verdict}"
        print(
            f"{row.name:56} {row.ours:9.1f} {row.peer:9.1f} {row.unit:3} {row.ratio:6.2f}x "
            f"{row.meaning}{' (CUDA only)' * row.cuda_only} {target}",
            flush=True,
        )


class _Process:
    """A suite's process, which does its imports at once and then waits for run()."""

    def __init__(self, name: str, mode: str, part: str = "0/1") -> None:
        self.name, self._folder = f"{name} {part}", tempfile.TemporaryDirectory()
        self._rows = Path(self._folder.name, "rows.json")
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--only", name, "--rows", str(self._rows)],
            env=os.environ | {"KVCACHE_BENCH": mode, "KVCACHE_BENCH_PART": part},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if mode == "warm" else None,
        )

    def run(self, limit: float) -> dict[str, Any]:
        start, process = time.perf_counter(), self._process
        try:
            process.communicate(b"\n", limit)
            failure = f"exit status {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
            failure = f"stopped after {limit:g} s"
        with self._folder:
            found = json.loads(self._rows.read_text()) if self._rows.exists() else {"rows": []}
        return found | {"failure": failure, "seconds": round(time.perf_counter() - start, 1)}


def _warm(names: list[str], limit: float) -> None:
    """On CUDA each kernel takes seconds to compile, and the compiler remembers it on disk."""
    counts = {name: WARMERS.get(name, 1) for name in names}
    jobs = [_Process(name, "warm", f"{i}/{n}") for name, n in counts.items() for i in range(n)]
    with ThreadPoolExecutor(len(jobs) + 1) as threads:
        for job, end in zip(jobs, threads.map(lambda job: job.run(limit), jobs), strict=True):
            print(f"Warmed {job.name}: {end['failure'] or end['seconds']}", flush=True)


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
    mode, waiting = "tiny" if args.tiny else "", {}
    if args.warm:
        waiting = {name: _Process(name, mode) for name in args.only}
        _warm(args.only, args.warm)
    for name in tqdm(args.only, "Suites", disable=None):
        tqdm.write(f"\n{name:56} {'kvcache':>9} {'peer':>9}")
        sys.stdout.flush()
        results[name] = (waiting.get(name) or _Process(name, mode)).run(args.limit)
        path.write_text(json.dumps(results, indent=1))
    print(f"\nWrote {path}:", ", ".join(f"{n} {results[n]['seconds']} s" for n in args.only))
    if failed := [f"{n} ({results[n]['failure']})" for n in args.only if results[n]["failure"]]:
        sys.exit(f"These suites did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
