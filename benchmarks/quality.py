"""What each format does to a real model's predictions, beside mlx-lm's own quantized cache.

The model runs in float32, and every figure is against the same model on a float32 cache. Works on
any device. Writes quality.png, and quality.json, which report.py takes.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import mlx.core as mx
import numpy as np
from mlx_lm import load
from mlx_lm.models import cache as stock
from tqdm import tqdm

import kvcache.lm
from kvcache.spec.layout import Layout

CHUNK = 2048
ROW = (
    "| {name} | {bits_per_value:.2f} | {size:.3f} | {kl:.5f} | {same_top_token:.1%} "
    "| {perplexity:.2f} |"
)
STOCK = [(8, 64), (4, 64), (4, 32)]
OURS = [(8, 8, 0), (8, 4, 0), (8, 4, 64), (4, 8, 0), (4, 4, 0), (4, 4, 64)]
_STRETCH = 64
CUE = 16  # The first tokens of a repeated passage only show which one it is.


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


def settings(model: Any, n_tokens: int) -> Iterator[tuple[str, Any]]:
    """Each one's name, and a function that makes its caches."""

    def ours(**options: Any) -> list[Any]:
        kvcache.lm.attach(model, capacity=n_tokens, reserve=None, **options)
        return stock.make_prompt_cache(model)

    def theirs(bits: int, group: int) -> list[Any]:
        return [StockQuantized(bits, group) for _ in model.layers]

    for bits, group in STOCK:
        yield f"mlx-lm {bits}, groups of {group}", partial(theirs, bits, group)
    yield "kvcache bf16", partial(ours, dtype=mx.bfloat16)
    for keys, values, recent in OURS:
        name = f"kvcache {keys}, {values}" + f", recent {recent}" * bool(recent)
        yield name, partial(ours, key_bits=keys, value_bits=values, recent=recent)


def bits_per_value(cache: Any) -> float:
    if isinstance(cache, StockQuantized):  # A 16-bit scale and bias for each group.
        return cache.scheme["bits"] + 32 / cache.scheme["group_size"]
    options = cache.model_cache.kv.options
    spec = Layout(**options).layers[0]  # Without the ring, whose size does not grow.
    return 8 * spec.format.record_bytes / (spec.format.key_dim + spec.format.value_dim)


def feed(model: Any, tokens: list[int], caches: list[Any]) -> None:
    for first in range(0, len(tokens), CHUNK):
        model(mx.array([tokens[first : first + CHUNK]]), cache=caches)
        mx.eval([cache.state for cache in caches])


def log_probabilities(model: Any, tokens: list[int], caches: list[Any]) -> np.ndarray:
    chunks = []
    for first in range(0, len(tokens) - 1, CHUNK):
        logits = model(mx.array([tokens[:-1][first : first + CHUNK]]), cache=caches)[0]
        chunks.append(np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True)))
    return np.concatenate(chunks)


def predictions(
    model: Any, caches: list[Any], scored: list[int], passage: list[int]
) -> list[np.ndarray]:
    """For the text's next tokens, and for a passage that is repeated after them."""
    text = log_probabilities(model, scored, caches)
    return [text, log_probabilities(model, passage, caches)[CUE:]] if passage else [text]


def standard_error(values: np.ndarray) -> float:
    """Of their mean. Neighbouring tokens are alike, so it goes by the means of stretches."""
    means = [part.mean() for part in np.array_split(values, max(len(values) // _STRETCH, 2))]
    return float(np.std(means, ddof=1) / len(means) ** 0.5)


def score(got: np.ndarray, exact: np.ndarray, tokens: list[int]) -> dict[str, Any]:
    following = tokens[-len(got) :]
    kl = (np.exp(exact) * (exact - got)).sum(axis=1, dtype=np.float64)
    return {
        "kl": float(kl.mean()),
        "kl_error": standard_error(kl),
        "same_top_token": float((got.argmax(axis=1) == exact.argmax(axis=1)).mean()),
        "right": float((got.argmax(axis=1) == following).mean()),
        "perplexity": float(np.exp(-got[np.arange(len(got)), following].mean())),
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
    parser.add_argument("--score", type=int, metavar="N", help="only the last N of them count")
    parser.add_argument(
        "--exact-history",
        action="store_true",
        help="compute the tokens before those once, in float32, and only store them in each format",
    )
    parser.add_argument(
        "--copy", type=int, default=0, metavar="N", help="then repeat the text's first N"
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the settings' names")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder")
    args = parser.parse_args()
    n_unscored = args.tokens - (args.score or args.tokens)
    if n_unscored < 0 or (args.copy and not CUE + 1 < args.copy <= args.tokens):
        sys.exit(f"--score and --copy must each fit in --tokens, and --copy pass {CUE + 1}.")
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

    history, scored, passage = tokens[:n_unscored], tokens[n_unscored:], tokens[: args.copy]
    feed(model, history, plain := stock.make_prompt_cache(model))
    exact, rows = predictions(model, plain, scored, passage), []

    about = {"model": args.model.rpartition("/")[2], "text": args.text.stem, "tokens": args.tokens}
    about |= {"scored": len(scored) - 1, "exact_history": args.exact_history}

    def note(name: str, bits: float, got: list[np.ndarray]) -> None:
        row = about | {"name": name, "bits_per_value": bits, "size": bits / 16}
        rows.append(row | score(got[0], exact[0], scored))
        line = ROW.format(**rows[-1])
        if passage:
            rows[-1]["copy"] = score(got[1], exact[1], passage)
            line += " {kl:.5f} | {right:.1%} |".format(**rows[-1]["copy"])
        tqdm.write(line)
        sys.stdout.flush()

    headings = ["Cache", "Bits per value", "Size", "KL", "Same top token", "Perplexity"]
    headings += ["KL in the copy", "Copied right"] * bool(passage)
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    note("float32", 32, exact)
    wanted = [s for s in settings(model, args.tokens + args.copy) if re.search(args.only, s[0])]
    for name, make in tqdm(wanted, disable=None):
        caches = make()
        if args.exact_history and history:
            for cache, own in zip(caches, plain, strict=True):
                cache.update_and_fetch(own.keys[:, :, :n_unscored], own.values[:, :, :n_unscored])
        else:
            feed(model, history, caches)
        got = predictions(model, caches, scored, passage)
        note(name, bits_per_value(caches[0]), got)

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "quality.json").write_text(json.dumps({"quality": rows}, indent=1))
    plot(rows, f"{about['model']}, {args.tokens:,} tokens", args.out / "quality.png")


if __name__ == "__main__":
    main()
