"""A pretrained model gives the stock cache's greedy tokens.

It runs in float32. In bfloat16, logits one rounding step apart are common, and two correct ways of
summing attention may then pick different tokens.
"""

import json
import shutil
from unittest import mock

import mlx.core as mx
import mlx_lm
import pytest
import real_model
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock
from mlx_lm.models.base import create_causal_mask

from kvcache.lm import PromptCache, attach, detach
from kvcache.model.runner import Runner

pytestmark = pytest.mark.real_model
N = 6
ANSWER = {real_model.DOCUMENTED: "Paris", real_model.SUBSTITUTE: "French Republic"}
TEXTS = ["The capital of France is", "One, two,"]


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = mlx_lm.load(real_model.name())
    model.set_dtype(mx.float32)
    wanted = [mlx_lm.generate(model, tokenizer, text, max_tokens=N) for text in TEXTS]
    probe, found = Runner._probe, []

    def probe_once(runner):
        """It runs on `ops` with none of the options, so each test would find the same."""
        found[:] = found or probe(runner)
        return tuple(found)

    with mock.patch.object(Runner, "_probe", probe_once):
        yield model, tokenizer, wanted


@pytest.fixture
def real(loaded):
    yield loaded
    detach(loaded[0])


def test_generate_and_batch_generate(target, real):
    model, tokenizer, wanted = real
    report = attach(model)
    assert (report.path, report.target) == ("fused", target)
    assert ANSWER[real_model.name()] in wanted[0]
    assert mlx_lm.generate(model, tokenizer, TEXTS[0], max_tokens=N) == wanted[0]
    prompts = [tokenizer.encode(text) for text in TEXTS]
    texts = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=N).texts
    assert [text.strip() for text in texts] == [text.strip() for text in wanted]


def test_a_sliding_run_equals_a_masked_full_history(target, real):
    class Masked(stock.KVCache):
        def make_mask(self, n, **_):
            return create_causal_mask(n, self.offset, window_size=4)

    model, tokenizer, unlimited = real
    caches = [Masked() for _ in model.layers]
    wanted = mlx_lm.generate(model, tokenizer, TEXTS[0], max_tokens=10, prompt_cache=caches)
    attach(model, window=4, rollback=0)
    assert mlx_lm.generate(model, tokenizer, TEXTS[0], max_tokens=10) == wanted
    assert not wanted.startswith(unlimited[0])


def test_reuse_changes_no_answer(target, real):
    model, tokenizer, wanted = real
    attach(model, max_bytes="8MB")
    stored, prompt = PromptCache(), tokenizer.encode(TEXTS[0])
    earlier, caches = [*prompt[:3], 100, 200], stock.make_prompt_cache(model)
    model(mx.array([earlier]), cache=caches)
    stored.insert_cache("model", earlier, caches)
    caches, rest = stored.fetch_nearest_cache("model", prompt)
    assert rest == prompt[3:]
    assert mlx_lm.generate(model, tokenizer, rest, max_tokens=N, prompt_cache=caches) == wanted[0]


def test_the_server(real, tmp_path):
    from sdk_chats import openai_sdk
    from serving import served

    model, tokenizer, wanted = real
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(vars(model.args)))
    with served(tmp_path, "--max-bytes", "32MB", "--no-drafts") as server:
        client = openai_sdk(server.port)
        for n_reused in (0, 4):
            options = {"model": "default_model", "max_tokens": N, "temperature": 0}
            response = client.completions.create(prompt=TEXTS[0], **options)
            assert response.choices[0].text.strip() == wanted[0].strip()
            assert response.usage.prompt_tokens_details.cached_tokens == n_reused
    shutil.rmtree(tmp_path)
