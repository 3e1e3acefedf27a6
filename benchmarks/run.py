"""Run the benchmarks, each suite in a process of its own, and write their rows to results.json."""

import argparse
import atexit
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
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

SUITES = [
    "recomputed",
    "instructions",
    "attention",
    "prefill",
    "families",
    "latent",
    "sparse",
    "recent",
    "model",
    "hybrid",
    "pool",
    "first_use",
    "server",
    "engine",
    "images",
    "drafts_modelled",
    "streams",
    "disk",
    "disk_counts",
    "shapes",
]
PARTS = {
    "families": 7,
    "prefill": 2,
    "attention": 2,
    "shapes": 4,
    "engine": 4,
    "sparse": 4,
    "recent": 3,
}
"""Under --warm, so many processes divide the cases that a suite passes through harness.share()."""
SETTING_UP = {"engine"}
"""These yield None once a case is set up, which under --warm takes the place of a small run."""


def _warm_up(name: str) -> None:
    """Run the suite once in its small form, and forget its modules but not what they compiled."""
    mode, os.environ["KVCACHE_BENCH"] = os.environ["KVCACHE_BENCH"], "warm"
    clean = importlib.import_module("harness").clean
    try:
        list(importlib.import_module(f"suite_{name}").run())
    except Exception:  # It may have lacked only the memory that other suites held.
        traceback.print_exc()
    for path in Path(__file__).parent.glob("*.py"):
        if (module := sys.modules.get(path.stem)) and Path(module.__file__).samefile(path):
            del sys.modules[path.stem]
    os.environ["KVCACHE_BENCH"] = mode
    clean()


def _run_suite(name: str, folder: Path, warm: bool) -> None:
    """In the suite's own process. Each row is saved at once, so that a crash loses no other."""
    faulthandler.register(signal.SIGTERM, chain=True)  # A suite that is stopped says where it was.
    import mlx.core as mx

    usual = mx.set_cache_limit(2**28)  # Other suites need the memory until its turn comes.
    if warm and name not in SETTING_UP:
        _warm_up(name)
    import harness

    about = {
        "device": str(mx.device_info().get("device_name", "CPU")),
        "mode": harness.MODE,
        "mlx": mx.__version__,
        "mlx-lm": version("mlx-lm"),
    }
    found: dict[str, Any] = {"about": about, "rows": []}
    rows = importlib.import_module(f"suite_{name}").run()
    if warm and name in SETTING_UP:
        next(rows)
    (folder / "ready").touch()
    if not sys.stdin.readline():  # Its turn has come, unless the runner has gone.
        return
    mx.set_cache_limit(usual)
    mx.set_memory_limit(harness.unclaimed_memory())
    for row in filter(None, rows):
        found["rows"].append(dataclasses.asdict(row))
        (folder / "rows.json").write_text(json.dumps(found))
        target = "" if row.target is None else f"target {row.target:.3g} {row.verdict}"
        print(
            f"{row.name:56} {row.ours:9.2f} {row.peer:9.2f} {row.unit:3} {row.ratio:6.2f}x "
            f"{row.meaning}{' (CUDA only)' * row.cuda_only} {target}",
            flush=True,
        )


class _Part:
    """A process that gets ready at once, and times its part of a suite when run() is called."""

    def __init__(self, name: str, part: str, tiny: bool) -> None:
        self.name, self._folder = name, tempfile.TemporaryDirectory()
        mode = "tiny" if tiny else os.environ.get("KVCACHE_BENCH", "")
        self._settings = {"KVCACHE_BENCH": mode, "KVCACHE_BENCH_PART": part}
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, *flags: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, __file__, "--only", self.name, "--in", self._folder.name, *flags]
        environment = os.environ | self._settings
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, start_new_session=True
        )
        atexit.register(self.stop)
        return self._process

    @property
    def warming(self) -> bool:
        running = self._process is not None and self._process.poll() is None
        return running and not Path(self._folder.name, "ready").exists()

    def signal(self, *numbers: int) -> None:
        """With the servers that it started, which would go on using the GPU."""
        for number in numbers:
            if self._process is not None and self._process.poll() is None:
                os.killpg(self._process.pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGTERM, signal.SIGCONT)
        if self._process is not None:
            self._process.wait()

    def run(self, limit: float) -> dict[str, Any]:
        process = self._process
        if process is None or process.poll() is not None:
            process = self.start()
        self.signal(signal.SIGCONT)
        try:
            process.communicate(b"\n", limit)
            failure = f"exit status {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            self.stop()
            failure = f"stopped after {limit:g} s"
        with self._folder:
            rows = Path(self._folder.name, "rows.json")
            found = json.loads(rows.read_text()) if rows.exists() else {}
        return found | {"failure": failure}


def _warm(parts: list[_Part], limit: float) -> None:
    start = time.perf_counter()
    for part in parts:
        part.start("--warm", str(limit))
    while any(part.warming for part in parts) and time.perf_counter() - start < limit:
        time.sleep(0.2)
    for part in parts:
        if part.warming:  # It would disturb the others, so it goes on when its turn comes.
            part.signal(signal.SIGSTOP)
    print(f"Warmed for {time.perf_counter() - start:.0f} s.", flush=True)


def _collect(parts: list[_Part], limit: float) -> Iterator[dict[str, Any]]:
    """A suite's results so far, after each of its parts."""
    start, rows, suite = time.perf_counter(), [], {"failure": None}
    for part in parts:
        found = part.run(limit)
        rows += found.get("rows", [])
        suite |= found | {"failure": found["failure"] or suite["failure"]}
        yield suite | {"rows": rows, "seconds": round(time.perf_counter() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SUITES, default=SUITES, help="other suites' rows are kept")
    add("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    add("--tiny", action="store_true", help="sizes that only show that it works, as on a CPU")
    add("--warm", type=float, metavar="SECONDS", help="first compile all suites side by side")
    add("--limit", type=float, default=900, metavar="SECONDS", help="the most for one process")
    add("--in", type=Path, dest="folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        return _run_suite(args.only[0], args.folder, bool(args.warm))

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    counts = {name: PARTS.get(name, 1) if args.warm else 1 for name in args.only}
    parts = {
        name: [_Part(name, f"{i}/{n}", args.tiny) for i in range(n)] for name, n in counts.items()
    }
    if args.warm:
        _warm([part for own in parts.values() for part in own], args.warm)
    for name, own in tqdm(parts.items(), "Suites", disable=None):
        tqdm.write(f"\n{name:56} {'kvcache':>9} {'peer':>9}")
        sys.stdout.flush()
        for results[name] in _collect(own, args.limit):
            path.write_text(json.dumps(results, indent=1))
    print(f"\nWrote {path}:", ", ".join(f"{n} {results[n]['seconds']} s" for n in parts))
    if failed := [f"{n} ({results[n]['failure']})" for n in parts if results[n]["failure"]]:
        sys.exit(f"These suites did not finish: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
