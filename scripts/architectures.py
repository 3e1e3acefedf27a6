"""Print, as Markdown, how kvcache runs each mlx-lm architecture that can be built tiny.

Each model is run on its own cache and on kvcache, past its windows: one row, and then a batch of
unequal prompts. Exits with 1 if any logits differ.
"""

import sys
from collections import defaultdict
from typing import Any

import mlx.core as mx
import tiny_models
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache
from tqdm import tqdm

import kvcache.lm

CALLS = (5, 1, 14, 1, 1, 3, 1, 20, 1)
PROMPTS = [list(range(3, 3 + n)) for n in (2, 21, 11)]
TOLERANCE = 2e-3


def one_row(model: Any) -> mx.array:
    caches, outputs, done = make_prompt_cache(model), [], 0
    for n in CALLS:
        tokens = (mx.arange(done, done := done + n) * 7 + 1) % tiny_models.VOCABULARY
        outputs.append(model(tokens[None], cache=caches))
        mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=1)


def batch(model: Any, prompts: list[list[int]] = PROMPTS) -> mx.array:
    """The log-probabilities of four steps per row, always choosing the same token."""
    generator = BatchGenerator(
        model, max_tokens=4, prefill_step_size=12, sampler=lambda x: mx.full(x.shape[:1], 7)
    )
    rows: dict[int, list[mx.array]] = {uid: [] for uid in generator.insert(prompts)}
    while responses := generator.next_generated():
        for response in responses:
            rows[response.uid].append(response.logprobs)
    return mx.stack([mx.stack(row) for row in rows.values()])


def distance(got: mx.array, wanted: mx.array) -> float:
    gap = mx.where(got == wanted, 0, mx.abs(got - wanted)).max()
    return float(gap / mx.maximum(mx.where(mx.isfinite(wanted), mx.abs(wanted), 0).max(), 1))


def _batch_equals(model: Any, solo: mx.array) -> bool:
    try:
        return distance(batch(model), solo) < TOLERANCE
    except Exception:
        return False


def examine(model: Any, wanted: mx.array, **options: Any) -> tuple[Any, bool, bool]:
    """attach()'s report, whether the logits agree with the stock cache's, and whether it batches.

    A model that batches on its own cache must do so on kvcache too.
    """
    try:
        solo = mx.concatenate([batch(model, [prompt]) for prompt in PROMPTS])
    except Exception:  # Its cache cannot be batched at all.
        solo = None
    batched_before = solo is not None and _batch_equals(model, solo)
    report = kvcache.lm.attach(model, **options)
    try:
        batches = solo is not None and _batch_equals(model, solo)
        same = distance(one_row(model), wanted) < TOLERANCE and batches >= batched_before
    finally:
        kvcache.lm.detach(model)
    return report, same, batches


def main() -> int:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in tqdm(sys.argv[1:] or tiny_models.architectures(), disable=None):
        try:
            model = tiny_models.build(name)
            wanted = one_row(model)
        except (Exception, SystemExit):
            groups["not built", "The script has no tiny settings for it"].append(name)
            continue
        report, same, batches = examine(model, wanted)
        note = report.reason[:1].upper() + report.reason[1:]
        if report.kept and report.n_layers:
            note += (
                f"{'. ' * bool(note)}Some layers keep their {', '.join(sorted(set(report.kept)))}"
            )
        groups[report.path if same else "DIFFERS", note].append(name + "*" * (not batches))
    order = ["DIFFERS", "fused", "ops", "own", "not built"]
    print("| Path | Why | Count | Architectures |\n|---|---|---|---|")
    for path, note in sorted(groups, key=lambda key: (order.index(key[0]), key[1])):
        names = groups[path, note]
        print(f"| {path} | {note} | {len(names)} | {', '.join(names)} |")
    print("\n\\* With or without kvcache, unequal prompts in a batch fail or come out wrong.")
    return int(any(path == "DIFFERS" for path, _ in groups))


if __name__ == "__main__":
    sys.exit(main())
