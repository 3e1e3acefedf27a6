"""`python -m kvcache plan`."""

import json
import re

import pytest
import tiny_models
from mlx_lm.models.cache import make_prompt_cache

from kvcache import KVCache
from kvcache.cli.main import main
from kvcache.lm import attach, detach
from kvcache.lm.layer import groups_in

LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHAPE = {"n_layers": 2, "n_kv_heads": 2, "head_dim": 64, "target": "ops"}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *flags, path=tmp_path):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        status, printed = main(["plan", str(path), *flags]), capsys.readouterr()
        rows = re.findall(r"^(.+) bits .* ([\d,]+|any|none fits)$", printed.out, re.MULTILINE)
        return printed.err if status else {name: text.replace(",", "") for name, text in rows}

    return run


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "qwen2", "qwen3_moe", "mistral_sliding", "phi3", "gpt2", "gpt_oss", "cohere2"),
        *("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma4", "exaone4"),
        *("deepseek_v2", "deepseek_v3", "qwen3_next", "lfm2"),
    ],
)
def test_the_plan_is_the_attached_models_nbytes(plan, name):
    config = tiny_models.config(name)
    config.pop("kv_lora_rank" if "text_config" in config else "", None)  # Not of this model.
    config.get("text_config", {}).pop("kv_lora_rank", None)
    model, sizes = tiny_models.build(name), plan(config, "--context", "100")
    for row, bits in (("32", {}), ("8, 4", {"key_bits": 8, "value_bits": 4})):
        attach(model, capacity=100, reserve=None, target="ops", **bits)
        assert int(sizes[row]) == groups_in(make_prompt_cache(model))[0].cache.nbytes
    detach(model)


def test_batch_and_budget(plan):
    sliding = LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    size = KVCache(**SHAPE, window=[32, None], capacity=2048, batch_size=3).nbytes
    assert plan({"text_config": sliding}, "--context", "2k", "--batch", "3")["16"] == str(size)
    assert plan(sliding, "--budget", str(size), "--batch", "3")["16"] == "2048"
    assert plan(sliding, "--budget", str(size - 1), "--batch", "3")["16"] == "2047"
    assert plan(sliding, "--budget", "1kb")["16"] == "none fits"
    assert (
        plan(sliding | {"layer_types": ["sliding_attention"] * 2}, "--budget", "1g")["16"] == "any"
    )
    assert plan(LLAMA, "--budget", "16GB") == plan(LLAMA, "--budget", "16g")
    assert plan(LLAMA, "--budget", "16 GiB")["16"] == str(2**24)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(plan, tmp_path, encoding):
    text = json.dumps(LLAMA | {"max_position_embeddings": 10.0}, indent=2).replace("\n", "\r\n")
    assert plan(text.encode(encoding), path=tmp_path / "config.json")["16"] == str(10 * 1024)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"{", "not valid JSON"),
        ([], "JSON list"),
        ({}, "no `num_hidden_layers`"),
        (LLAMA | {"num_key_value_heads": "2"}, "`num_key_value_heads` must be an integer"),
        (LLAMA | {"num_hidden_layers": 10**9}, "at most 4,096"),
        (LLAMA | {"attn_layer_period": 8}, "cannot size"),
        (LLAMA | {"layer_types": ["novel"] * 2}, "unknown types"),
        (LLAMA, "Pass --context or --budget"),
    ],
)
def test_a_config_that_cannot_be_sized(plan, config, message):
    assert message in plan(config)


def test_a_missing_file(plan, tmp_path):
    assert "no file or folder" in plan(LLAMA, path=tmp_path / "absent.json")
