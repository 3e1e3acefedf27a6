"""What each format does to a real model's predictions, beside mlx-lm's own quantized cache.

The model runs in float32, and every figure is against the same model on a float32 cache. Works on
any device. Writes quality.json and quality.png.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import mlx.core as mx
import numpy as np
from mlx_lm import load
from mlx_lm.models import cache as stock
from tqdm import tqdm

import kvcache.lm

CHUNK = 512
ROW = (
    "| {name} | {bits_per_value:.2f} | {size:.3f} | {kl:.5f} | {same_top_token:.1%} "
    "| {perplexity:.2f} |"
)
OURS = [(None, None), (8, 8), (8, 4), (4, 8), (4, 4)]


class StockQuantized(stock.KVCache):
    """mlx-lm's scheme, decoded at once: its quantized products are very slow on a CPU."""

    def __init__(self, bits: int, group_size: int) -> None:
        super().__init__()
        self.scheme = {"bits": bits, "group_size": group_size}

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        rounded = (
            mx.dequantize(*mx.quantize(x, **self.scheme), **self.scheme) for x in (keys, values)
        )
        return super().update_and_fetch(*rounded)


def log_probabilities(model: Any, tokens: list[int], caches: list[Any]) -> np.ndarray:
    chunks = []
    for first in range(0, len(tokens) - 1, CHUNK):
        logits = model(mx.array([tokens[:-1][first : first + CHUNK]]), cache=caches)[0]
        chunks.append(np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True)))
    return np.concatenate(chunks)


def score(
    name: str, bits: float, got: np.ndarray, exact: np.ndarray, tokens: list[int]
) -> dict[str, Any]:
    return {
        "name": name,
        "bits_per_value": bits,
        "size": bits / 16,
        "kl": float((np.exp(exact) * (exact - got)).sum(axis=1, dtype=np.float64).mean()),
        "same_top_token": float((got.argmax(axis=1) == exact.argmax(axis=1)).mean()),
        "perplexity": float(np.exp(-got[np.arange(len(got)), tokens[1:]].mean())),
    }


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for owner, colour in (("kvcache", "#3a76c0"), ("mlx-lm", "#c0603a")):
        own = [row for row in rows if row["name"].startswith(owner)]
        axes.scatter([r["size"] for r in own], [r["kl"] for r in own], color=colour, label=owner)
        for row in own:
            label, point = row["name"].removeprefix(owner), (row["size"], row["kl"])
            axes.annotate(label, point, (3, -3), textcoords="offset points", fontsize=8)
    axes.set(yscale="log", xlim=(0.2, 1.1), title=title)
    axes.set(xlabel="Size against bf16, scales included", ylabel="KL from a float32 cache")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--start", default="", help="begin at the first occurrence of this phrase")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text} as UTF-8: {error}")
    if args.start not in text:
        sys.exit(f"{args.text} does not contain {args.start!r}.")
    model, tokenizer = load(args.model)[:2]
    model.set_dtype(mx.float32)
    tokens = tokenizer.encode(text[text.index(args.start) :][: 8 * args.tokens])[: args.tokens + 1]
    if len(tokens) <= args.tokens:
        sys.exit(f"{args.text} gives only {len(tokens)} tokens. Lower --tokens.")

    exact = log_probabilities(model, tokens, stock.make_prompt_cache(model))
    rows = [score("float32", 32, exact, exact, tokens)]
    for bits, group in tqdm([(8, 64), (4, 64), (4, 32)], "mlx-lm", disable=None):
        got = log_probabilities(model, tokens, [StockQuantized(bits, group) for _ in model.layers])
        # A 16-bit scale and bias for each group.
        rows.append(
            score(f"mlx-lm {bits}, groups of {group}", bits + 32 / group, got, exact, tokens)
        )
    for key_bits, value_bits in tqdm(OURS, "kvcache", disable=None):
        options = (
            {"key_bits": key_bits, "value_bits": value_bits} if key_bits else {"dtype": mx.bfloat16}
        )
        kvcache.lm.attach(model, capacity=args.tokens, reserve=None, **options)
        caches = stock.make_prompt_cache(model)
        got = log_probabilities(model, tokens, caches)
        bits = 8 * caches[0].nbytes / (caches[0].keys.size + caches[0].values.size)
        name = f"kvcache {key_bits}, {value_bits}" if key_bits else "kvcache bf16"
        rows.append(score(name, bits, got, exact, tokens))

    print(
        "| Cache | Bits per value | Size | KL | Same top token | Perplexity |\n" + "|---" * 6 + "|"
    )
    for row in rows:
        print(ROW.format(**row))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "quality.json").write_text(json.dumps(rows, indent=1))
    plot(rows, f"{args.model.rpartition('/')[2]}, {args.tokens:,} tokens", args.out / "quality.png")


if __name__ == "__main__":
    main()
