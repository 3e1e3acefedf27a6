"""The rows of architectures.py for mlx-vlm's families, each tried with an image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import tiny_vlms
from mlx_vlm.generate.ar import BatchGenerator, _split_prompt_kwargs_per_row, generate_step
from tiny_vlms import Prompt, fed

import kvcache.lm
from kvcache.lm.hooks import attachment_of
from kvcache.model.images import ImagePrompt

TEXT = [(7 * i + 1) % 89 + 1 for i in range(64)]
FORCED = 7
WRONG = "WRONG"
_TOLERANCE = 2e-4
_MOST_RECOMPUTED = 8


def agree(got: mx.array, wanted: mx.array) -> bool:
    size = mx.maximum(mx.abs(wanted).max(), 1)
    return got.shape == wanted.shape and bool(mx.abs(got - wanted).max() < _TOLERANCE * size)


@contextmanager
def attached(model: Any, **options: Any) -> Iterator[Any]:
    report = kvcache.lm.attach(model, **options)
    try:
        yield report
    finally:
        kvcache.lm.detach(model)


def forced(logprobs: mx.array) -> mx.array:
    return mx.full(logprobs.shape[:1], FORCED)


def generated(model: Any, prompt: Prompt, **options: Any) -> mx.array:
    """The log-probabilities of four steps of generate_step(), always choosing the same token."""
    given = dict(prompt.inputs)
    first = given.pop("input_ids"), model, given.pop("pixel_values"), None
    steps = generate_step(*first, max_tokens=4, sampler=forced, **given | options)
    return mx.stack([logprobs for _, logprobs in steps])


class NeverStops:
    def __call__(self, token: int) -> bool:
        return False

    def add_eos_token_ids(self, tokens: Any) -> None:
        pass


def batch_generator(model: Any, **options: Any) -> BatchGenerator:
    tokenizer = SimpleNamespace(stopping_criteria=NeverStops())
    return BatchGenerator(model.language_model, tokenizer, sampler=forced, **options)


def insert(generator: BatchGenerator, model: Any, prompts: Sequence[Prompt], n_tokens: Any) -> Any:
    """As batch_generate() does it, with what the processor would give for all of them."""
    width = max(len(prompt.tokens) for prompt in prompts)

    def joined(key: str) -> mx.array:
        arrays = [prompt.inputs[key] for prompt in prompts]
        if key.endswith(("input_ids", "token_type_ids")):
            arrays = [mx.pad(x, [(0, 0), (width - x.shape[1], 0)]) for x in arrays]
        return mx.concatenate(arrays)

    given = {key: joined(key) for key, value in prompts[0].inputs.items() if value is not None}
    ids, pixels = given.pop("input_ids"), given.pop("pixel_values", None)
    mask = (ids > 0).astype(mx.int32)
    features = model.get_input_embeddings(ids, pixels, mask=mask, **given).to_dict()
    given |= {key: value for key, value in features.items() if value is not None}
    rows = _split_prompt_kwargs_per_row(given, len(prompts))
    return generator.insert(ids, n_tokens, rows, attention_mask=mask)


def finished(generator: BatchGenerator, rows: dict[int, list[float]]) -> mx.array:
    """`[rows, 4]`: the chosen token's log-probability at the first steps."""
    while generator.has_work:
        for response in generator.next()[1]:
            rows[response.uid].append(response.token_logprob)
    generator.close()
    return mx.array([row[:4] for row in rows.values()])


def batch(model: Any, prompts: Sequence[Prompt], **options: Any) -> mx.array:
    """The first row ends early."""
    generator = batch_generator(model, **options)
    uids = insert(generator, model, prompts, [4 + bool(row) for row in range(len(prompts))])
    return finished(generator, {uid: [] for uid in uids})


def unequal(name: str) -> list[Prompt]:
    parts = [(TEXT[:2], 1, TEXT[2:4]), (TEXT[:13], 1, TEXT[:9]), (TEXT[5:9], 1, TEXT[:6])]
    return [tiny_vlms.prompt(name, *each) for each in parts]


def batches(name: str, model: Any, before: mx.array | None) -> str:
    """`before` is the batch on mlx-vlm's own caches, which may differ from its rows alone."""
    alone = mx.stack([generated(model, prompt)[:, FORCED] for prompt in unequal(name)])
    got = batch(model, unequal(name))
    return (
        "yes" if agree(got, alone) else "no" if before is not None and agree(got, before) else WRONG
    )


def decoded(model: Any, caches: list[Any], *calls: list[int]) -> mx.array:
    for tokens in calls:
        mx.eval(logits := model.language_model(mx.array([tokens]), cache=caches).logits[0, -1])
    return logits


def rollback(name: str, model: Any) -> bool:
    """Whether trims across calls, and across an image, give the logits of a run without them."""
    prompt = tiny_vlms.prompt(name, TEXT[:11], 1, TEXT[:2])
    after_it = fed(model, tiny_vlms.prompt(name, TEXT[:11], 1, [*TEXT[:3], 5]))[0][-1]
    before_it = fed(model, tiny_vlms.prompt(name, [*TEXT[:10], *TEXT[:20], 5]))[0][-1]
    with attached(model, rollback=32):
        caches = fed(model, prompt)[1]
        fed(model, tiny_vlms.prompt(name, 2, TEXT[:1], 3, TEXT[:1]))  # It has other positions.
        decoded(model, caches, TEXT[2:5], TEXT[5:6], TEXT[6:9])
        kvcache.lm.trim(caches, 6)
        first = decoded(model, caches, [5])
        kvcache.lm.trim(caches, caches[0].offset - 10)
        return agree(first, after_it) and agree(decoded(model, caches, TEXT[:20], [5]), before_it)


def prefilled(runner: Any, prompt: Prompt, most: int = 2048) -> tuple[mx.array, Any, int, int]:
    """The last logits, the cache, how many tokens were reused, and how many images were read."""
    read: list[int] = []
    images = [
        image._replace(load=lambda image=image: read.append(1) or image.load())
        for image in prompt.images
    ]
    own, tokens = ImagePrompt(runner, prompt.tokens, images), mx.array([prompt.tokens])
    own.resume(cache := runner.open(own.key))
    n_reused = cache.offsets[0]
    while (start := cache.offsets[0]) < tokens.size:
        stop = own.chunk_end(start, min(start + most, tokens.size))
        if own.has_image(start, stop):
            own.feed(runner, cache, stop)
        else:
            logits = runner.forward(cache, tokens[:, start:stop])[0, -1]
    runner.release(cache, own.key)
    return logits, cache, n_reused, len(read)


def reuse(name: str, model: Any) -> str:
    """Whether a second question, and a next turn with another image, read no image twice."""
    first = TEXT[:11], 1, TEXT[:12]
    turns = [first, (*first[:2], TEXT[:9] + TEXT[20:23]), (*first, 2, TEXT[:3])]
    prompts = [tiny_vlms.prompt(name, *parts) for parts in turns]
    wanted = [fed(model, prompt)[0][-1] for prompt in prompts]
    with attached(model, max_bytes="8MB"):
        found = [prefilled(attachment_of(model), prompt, most=5) for prompt in prompts]
    if not all(agree(got[0], logits) for got, logits in zip(found, wanted, strict=True)):
        return WRONG
    kept = found[1][2] >= len(prompts[0].tokens) - 3 - _MOST_RECOMPUTED
    return "yes" if kept and [n_read for *_, n_read in found] == [1, 0, 1] else "no"


class Row(NamedTuple):
    path: str
    batches: str = ""
    rollback: str = ""
    reuse: str = ""
    note: str = ""


def survey(name: str) -> Row:
    model = tiny_vlms.build(name)
    prompt = tiny_vlms.prompt(name, TEXT[:11], 1, TEXT[:3], 2, TEXT[:5])
    if name == "mllama":
        prompt = tiny_vlms.prompt(name, TEXT[:11], 1, TEXT[:3])
    wanted = generated(model, prompt, prefill_step_size=7)
    try:
        before = batch(model, unequal(name))
    except Exception:  # It cannot be batched at all.
        before = None
    with attached(model) as report:
        same = agree(generated(model, prompt, prefill_step_size=7), wanted)
        habits, note = attachment_of(model).profile.images, report.reason
        in_batches = "no" if before is None and report.kept else batches(name, model, before)
    if report.kept:
        return Row(report.path if same else WRONG, in_batches, "no", "no", note.capitalize())
    notes = [
        note,
        "an image's tokens see each other" * habits.see_ahead,
        "it has multimodal RoPE" * hasattr(model.language_model, "_rope_deltas"),
        "it has recurrent state" * bool(report.n_recurrent),
    ]
    trims = "yes" if rollback(name, model) else WRONG
    note = ". ".join(text[0].upper() + text[1:] for text in notes if text)
    return Row(report.path if same else WRONG, in_batches, trims, reuse(name, model), note)
