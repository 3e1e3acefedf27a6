"""Print, as Markdown, what kvcache does for each mlx-lm architecture, or for those named.

With --vlm first, they are mlx-vlm's families, and each is tried with images.

A tiny model of each is run on its own cache and on kvcache, past its windows: as one row, as a
batch of unequal prompts, through a trim, and from a stored prompt. Exits with 1 if kvcache gives
other logits, or if `plan` expects other layers than attach() finds.
"""

import sys
from collections import defaultdict
from typing import Any, NamedTuple

import mlx.core as mx
import tiny_models
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from tqdm import tqdm

import kvcache.lm
from kvcache.lm import sizing
from kvcache.lm.layers import model_caches_in
from kvcache.spec.layout import Layout

CALLS = (5, 1, 14, 1, 1, 3, 1, 20, 1)
PROMPTS = [list(range(3, 3 + n)) for n in (2, 21, 11)]
TOLERANCE = 2e-3
WRONG = "WRONG"
_TEXT = [(7 * i + 1) % tiny_models.VOCABULARY for i in range(64)]
_OTHER = [90, 91, 92]
_MOST_RECOMPUTED = 16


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


def _fed(model: Any, caches: list[Any], *calls: list[int]) -> mx.array:
    """The logits after the last token."""
    for tokens in calls:
        mx.eval(logits := model(mx.array([tokens]), cache=caches)[:, -1])
    return logits


def _fresh(model: Any, tokens: list[int]) -> mx.array:
    return _fed(model, make_prompt_cache(model), tokens)


def rollback(model: Any) -> str:
    """Whether a trim across three calls gives the logits of a run without those tokens."""
    wanted = _fresh(model, _TEXT[:28] + _OTHER)
    report = kvcache.lm.attach(model)
    try:
        caches = make_prompt_cache(model)
        _fed(model, caches, _TEXT[:26], _TEXT[26:30], _TEXT[30:31], _TEXT[31:34])
        if not can_trim_prompt_cache(caches):
            return "no"
        exact = trim_prompt_cache(caches, 6) == 6
        exact = exact and distance(_fed(model, caches, _OTHER), wanted) < TOLERANCE
        # A cache that the model keeps trims as it does in mlx-lm.
        return "yes" if exact else "no" if report.kept else WRONG
    finally:
        kvcache.lm.detach(model)


def reuse(model: Any) -> str:
    """Whether a pool serves the next turn, and a prompt whose end was edited."""
    prompt, reply = _TEXT[:48], _TEXT[48:52]
    unchanged = [prompt + reply, prompt[:-4]]
    wanted = [_fresh(model, tokens + _OTHER) for tokens in unchanged]
    try:
        kvcache.lm.attach(model, max_bytes="8MB")
    except ValueError:
        return "no"
    try:
        stored = kvcache.lm.PromptCache()
        caches = stored.fetch_nearest_cache("tiny", prompt)[0] or make_prompt_cache(model)
        _fed(model, caches, prompt[:-1], *([token] for token in prompt[-1:] + reply))
        stored.insert_cache("tiny", prompt + reply, caches)
        served = []
        for tokens, logits in zip(unchanged, wanted, strict=True):
            caches, rest = stored.fetch_nearest_cache("tiny", tokens + _OTHER)
            if (
                not distance(_fed(model, caches or make_prompt_cache(model), rest), logits)
                < TOLERANCE
            ):
                return WRONG
            served.append(len(rest) - len(_OTHER) <= _MOST_RECOMPUTED)
        return "yes" if all(served) else "next turn" if served[0] else "no"
    finally:
        kvcache.lm.detach(model)


def _planned(name: str, model: Any) -> bool:
    planned = sizing.model_shape(tiny_models.config(name)).options
    report = kvcache.lm.attach(model)
    try:
        if planned is None or not report.n_layers:
            return planned is None and not report.n_layers
        found = model_caches_in(make_prompt_cache(model))[0].kv.options
        return not Layout(**planned, dtype=found["dtype"]).difference(Layout(**found))
    finally:
        kvcache.lm.detach(model)


class Row(NamedTuple):
    path: str
    batches: str = ""
    rollback: str = ""
    reuse: str = ""
    note: str = ""


def survey(name: str) -> Row:
    if name in tiny_models.UNBUILT:
        return Row("not tried", note=tiny_models.UNBUILT[name])
    try:
        model = tiny_models.build(name)
        report, same, batches = examine(model, one_row(model))
        notes = [report.reason, report.state_reason]
        notes.append("it has recurrent state" * bool(report.n_recurrent))
        if report.kept and report.n_layers:
            notes.append(f"some layers keep their {', '.join(sorted(set(report.kept)))}")
        cut = _fed(model, make_prompt_cache(model), _TEXT[:26], _TEXT[26:31])
        if distance(cut, _fresh(model, _TEXT[:31])) < TOLERANCE:
            tried = rollback(model), reuse(model)
        else:
            tried = "unknown", "unknown"
            notes.append("on mlx-lm's own cache, its logits depend on where a prompt is cut")
        note = ". ".join(text[0].upper() + text[1:] for text in notes if text)
        path = report.path if same and _planned(name, model) else WRONG
        return Row(path, "yes" if batches else "no", *tried, note)
    except Exception as error:  # The other architectures still get their rows.
        return Row(WRONG, note=f"{type(error).__name__}: {error}")


def table(rows: dict[str, Row]) -> str:
    groups: dict[Row, list[str]] = defaultdict(list)
    for name, row in rows.items():
        groups[row].append(name)
    order = [WRONG, "fused", "ops", "own", "not tried"]
    lines = [
        "| Architectures | Count | Path | Batches | Rollback | Reuse | Notes |",
        "|---" * 7 + "|",
    ]
    for row in sorted(groups, key=lambda row: (order.index(row.path), -len(groups[row]), row)):
        lines.append(f"| {', '.join(groups[row])} | {len(groups[row])} | {' | '.join(row)} |")
    return "\n".join(lines)


def main() -> int:
    if sys.argv[1:2] == ["--vlm"]:
        import vlm_architectures as vlm  # Here, so that the rest runs without mlx-vlm.

        names, row_of = sys.argv[2:] or [*vlm.tiny_vlms.FAMILIES], vlm.survey
    else:
        names, row_of = sys.argv[1:] or tiny_models.architectures(), survey
    rows = {name: row_of(name) for name in tqdm(names, disable=None)}
    print(table(rows))
    return int(any(WRONG in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
