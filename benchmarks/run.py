"""Run the benchmarks on this machine's GPU, and write results.json and speedups.png."""

import argparse
import dataclasses
import importlib
import json
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import mlx.core as mx
from harness import Result
from tqdm import tqdm

import kvcache

# Each suite's number of results, for the progress bar.
SUITES = {
    "append": 10,
    "attention": 11,
    "quantized": 22,
    "model": 13,
    "pool": 9,
    "reuse": 3,
    "torch": 5,
    "quantized_peer": 2,
}


def line(result: Result) -> str:
    target = "" if result.target is None else f"{result.target:.3g} {result.verdict}"
    return (
        f"{result.name:50} {result.ours:9.1f} {result.peer:9.1f} {result.unit:3} "
        f"{result.ratio:6.2f}x {result.meaning:30} {target}"
    )


def plot(results: list[Result], device: str, path: Path) -> None:
    shown = [result for result in results if result.meaning.startswith("faster")][::-1]
    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.24 * len(shown)), layout="constrained")
    colours = ["#c0603a" if result.verdict == "MISSED" else "#3a76c0" for result in shown]
    widths = [result.ratio - 1 for result in shown]
    bars = axes.barh([result.name for result in shown], widths, left=1, color=colours)
    axes.bar_label(bars, [f" {result.ratio:.2f}x" for result in shown], fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], labels=["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.margins(x=0.1, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", labelsize=8)
    axes.set_title(f"Speed against mlx-lm on {device}\n(orange: short of its target)", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    args = parser.parse_args()
    target = kvcache.KVCache(n_layers=1, n_kv_heads=1, head_dim=128).target
    if target == "ops":
        sys.exit(
            "The benchmarks time the kernels, which need a GPU. Run `python -m kvcache check`."
        )

    device, results = str(mx.device_info()["device_name"]), []
    about = {"device": device, "target": target, "mlx": mx.__version__, "mlx-lm": version("mlx-lm")}
    failed: list[str] = []
    args.out.mkdir(parents=True, exist_ok=True)
    print(about, f"{'':50} {'kvcache':>9} {'peer':>9}", sep="\n")
    with tqdm(total=sum(SUITES[name] for name in args.only), disable=None) as progress:
        for name in args.only:
            try:
                for result in importlib.import_module(f"suite_{name}").run():
                    results.append(result)
                    progress.write(line(result))
                    progress.update()
                    rows = [dataclasses.asdict(r) | {"ratio": r.ratio} for r in results]
                    text = json.dumps(about | {"results": rows}, indent=1)
                    (args.out / "results.json").write_text(text)
            except Exception:  # One suite may not fit this machine; the others still count.
                progress.write(traceback.format_exc())
                failed.append(name)
    plot(results, device, args.out / "speedups.png")
    print(f"Wrote results.json and speedups.png to {args.out}")
    if failed:
        sys.exit(f"These suites did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
