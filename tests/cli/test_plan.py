"""`python -m kvcache plan`."""

import json
import re
import subprocess
import sys

import mlx.core as mx
import pytest
import tiny_models
from lm_support import PROMPT, fed
from mlx_lm.models import cache as stock
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

from kvcache import CacheOverflowError, KVCache, Pool
from kvcache.cli.main import main
from kvcache.cli.plan import cache_shape
from kvcache.lm import PromptCache, attach, detach, sizing
from kvcache.lm.layers import model_caches_in
from kvcache.model.host import leaves
from kvcache.spec.arguments import show_bytes
from kvcache.spec.layout import Layout
from kvcache.spec.model_config import context_length
from kvcache.spec.model_shape import from_config

LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHAPE = {"n_layers": 2, "n_kv_heads": 2, "head_dim": 64, "target": "ops"}
LLAMA_3_2 = {
    "model_type": "llama",
    "num_hidden_layers": 28,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192},
}
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
QWEN_3_6 = {
    "model_type": "qwen3_5",
    "text_config": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
}


class Table(dict):
    """By format, the last column. `text` is all that was printed."""


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, *flags, path=tmp_path):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        status, printed = main(["plan", str(path), *flags]), capsys.readouterr()
        rows = re.findall(r"^([\d, ]+) bits .*  (\S+|none fits)$", printed.out, re.MULTILINE)
        table = Table({name: text.replace(",", "") for name, text in rows})
        table.text = printed.out
        return printed.err if status else table

    return run


def tiny_config(name):
    """Without the tiny models' common setting that would make any model look latent."""
    config = tiny_models.config(name)
    if "text_config" in config and not name.startswith("kimi"):
        del config["kv_lora_rank"], config["text_config"]["kv_lora_rank"]
    return config


def state_bytes(caches):
    return sum(c.nbytes for c in leaves(caches) if isinstance(c, stock.ArraysCache))


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "qwen2", "qwen3_moe", "mistral_sliding", "phi3", "gpt2", "gpt_oss", "cohere2"),
        *("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma4", "exaone4"),
        *("deepseek_v2", "deepseek_v3", "qwen3_next", "lfm2", "nemotron_h", "falcon_h1", "dbrx"),
    ],
)
def test_the_plan_is_the_attached_models_nbytes_and_its_state(plan, name):
    model, sizes = tiny_models.build(name), plan(tiny_config(name), "--context", "100")
    assert "Only the config" not in sizes.text
    state = state_bytes(fed(model, PROMPT[:5]))
    attach(model, capacity=100, reserve=None, target="ops")
    cache = model_caches_in(make_prompt_cache(model))[0].kv
    detach(model)
    assert int(sizes["32"]) == cache.nbytes + state
    if not state:
        assert int(sizes["8, 4"]) == cache.quantized(8, 4).nbytes


@pytest.mark.parametrize("name", ["deepseek_v41", "plamo3", "mamba2"])
def test_a_model_that_keeps_its_own_cache_is_sized_by_that(plan, name):
    model = tiny_models.build(name)
    assert attach(model).path == "own"
    detach(model)
    sizes = plan(tiny_config(name), "--context", "256")
    caches = make_prompt_cache(model)
    model(mx.ones((1, 8 if name == "mamba2" else 256), mx.int32), cache=caches)
    if name == "plamo3":
        held = sum(c.nbytes * c.size() // c.keys.shape[2] for c in leaves(caches))
    else:
        held = sum(c.nbytes for c in caches)
    assert sizes == {"16": sizes["16"], "32": str(held)}


def test_llama_4s_chunked_layers_stop_growing(plan):
    config, token = tiny_config("llama4"), 2 * 2 * 16 * 2
    sizes = plan(config, "--context", "1000")
    assert int(sizes["16"]) == token * (1000 + 3 * (16 + 16))
    assert "--max-bytes for 2 chats" in plan(config, "--chats", "2").text
    assert "a pool cannot hold" in plan(tiny_config("plamo3"), "--chats", "2").text


@pytest.mark.parametrize(
    ("name", "n_indexed", "token"), [("deepseek_v32", 4, 32 + 16), ("minimax_m3_vl", 2, 2 * 32)]
)
def test_index_rows_count_once(plan, name, n_indexed, token):
    sizes = plan(tiny_config(name), "--context", "1000")
    assert int(sizes["16"]) == 1000 * 2 * (4 * token + n_indexed * 32)
    assert f"{n_indexed} of them with index rows" in sizes.text


def test_lfm2_with_its_attention_layers_by_number(plan):
    config = tiny_config("lfm2")
    numbered = {k: v for k, v in config.items() if k != "layer_types"} | {"full_attn_idxs": [1, 3]}
    assert plan(numbered) == plan(config)


def test_real_sizes_allocate_nothing(plan):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    state = 48 * (48 * 128 * 128 * 4 + 3 * (2 * 16 + 48) * 128 * 2)
    sizes = plan(QWEN_3_6, "--context", "1000", "--batch", "2")
    assert int(sizes["16"]) == 2 * (state + 1000 * 16 * 4 * 512 * 2)
    assert "146.8 MiB of recurrent state" in sizes.text
    assert int(plan(LLAMA_3_2)["16"]) == 131072 * 28 * 8 * 256 * 2
    assert int(plan(GEMMA_3)["16"]) == (5 * 131072 + 29 * 1040) * 4 * 512 * 2
    assert mx.get_peak_memory() - before < 2**20


def test_a_model_that_asks_for_a_value_is_not_computed(plan, monkeypatch):
    monkeypatch.setattr(llama.MLP, "__call__", lambda self, x: x * x.sum().item())
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert "Only the config was read" in plan(tiny_config("llama") | {"vocab_size": 10**5}).text
    assert mx.get_peak_memory() - before < 2**20


def test_a_models_own_code_is_not_run(plan, tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit")
    assert "code of its own" in plan(LLAMA_3_2 | {"model_file": "model.py"}).text


@pytest.mark.parametrize(
    ("scaling", "stated", "context"),
    [
        (LLAMA_3_2["rope_scaling"], 131072, 131072),
        ({"type": "longrope", "factor": 64, "original_max_position_embeddings": 4096}, 8192, 8192),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 32768, 131072),
        ({"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}, 163840, 163840),
        ({"type": "linear", "factor": 4.0}, 4096, 16384),
    ],
)
def test_the_context_of_a_scaled_rotary_embedding(scaling, stated, context):
    assert context_length({"max_position_embeddings": stated, "rope_scaling": scaling}) == context


@pytest.mark.parametrize("stated", [None, 32768, 131072])
def test_the_context_of_gemma_3(stated):
    assert context_length(GEMMA_3["text_config"] | {"max_position_embeddings": stated}) == 131072


def test_every_architecture_is_sized_and_the_config_alone_agrees_or_refuses():
    n_read = 0
    for name in set(tiny_models.architectures()) - set(tiny_models.UNBUILT):
        config = tiny_config(name)
        options = sizing.model_shape(config).options
        try:
            read = from_config(config).options
        except (ValueError, TypeError):
            continue
        n_read += 1
        assert not options or not Layout(**read).difference(Layout(**options)), name
    assert n_read > 90


def test_without_mlx_lm_the_plan_says_what_it_left_out(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_3_6))
    program = "import sys; sys.modules['mlx_lm'] = None; from kvcache.__main__ import main; main()"
    command = [sys.executable, "-c", program, "plan", str(tmp_path), "--context", "1000"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{1000 * 16 * 4 * 512 * 2:,}" in printed and "mlx-lm is not installed" in printed
    assert "leaves out the state of 48 recurrent layers" in printed


def test_the_max_bytes_of_a_purely_recurrent_model_keeps_its_chats(plan):
    model, stored = tiny_models.build("mamba"), PromptCache()
    attach(model, max_bytes=plan(tiny_config("mamba"), "--context", "40", "--chats", "3")["32"])
    for chat in range(3):
        stored.insert_cache("m", [chat] * 30, fed(model, [chat] * 30))
    assert [len(stored.fetch_nearest_cache("m", [chat] * 39)[1]) for chat in range(3)] == [9] * 3
    detach(model)


def take_turns(config, max_bytes, n_chats, context):
    """The most unchanged tokens that a chat computes again, going on in turn and all at once."""
    shape, state = cache_shape(config), sizing.model_shape(config).kept
    arrays = [mx.zeros((int(part.token_bytes),), mx.uint8) for part in state]
    pool = Pool(**shape, max_bytes=max_bytes, checkpoints=bool(arrays), target="ops")

    def turn(prompts):
        opened = [pool.open(prompt, reserve=1) for prompt in prompts]
        for cache, n_reused in opened:
            n_new = len(prompts[0]) - n_reused
            offsets = pool.checkpoint_offsets(cache, n_new) if arrays else []
            for i in range(shape["n_layers"]):
                rows = mx.zeros((1, shape["n_kv_heads"][i], n_new, shape["head_dim"][i]))
                cache.append(i, rows, rows)
            for offset in offsets:
                pool.checkpoint(cache, arrays, offset)
        for (cache, _), prompt in zip(opened, prompts, strict=True):
            pool.release(cache, prompt, checkpoint=arrays or None)
        return min(n_reused for _, n_reused in opened)

    lengths = context - 200, context - 100, context - 1
    for chat in range(n_chats):
        turn([[chat] * lengths[0]])
    in_turns = min(turn([[chat] * lengths[1]]) for chat in range(n_chats))
    together = turn([[chat] * lengths[2] for chat in range(n_chats)])
    return max(lengths[0] - in_turns, lengths[1] - together)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_next"])
def test_so_many_chats_lose_nothing_in_the_max_bytes_given(plan, name):
    config = tiny_config(name) | {"sliding_window": 100}
    max_bytes = plan(config, "--context", "1000", "--chats", "3")["16"]
    assert take_turns(config, max_bytes, 3, 1000) == 0
    with pytest.raises(CacheOverflowError):
        take_turns(config, max_bytes, 7, 1000)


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


def test_whole_numbers_written_with_a_point(plan):
    pointed = re.sub(r": (\d+)\b", r": \1.0", json.dumps(QWEN_3_6)).encode()
    assert plan(pointed, "--context", "9").text == plan(QWEN_3_6, "--context", "9").text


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
        (LLAMA | {"num_attention_heads": 0}, "at least 1"),
        (LLAMA | {"text_config": "x"}, "must hold settings"),
        (LLAMA_3_2 | {"num_hidden_layers": 10**9}, "at most 4,096"),
        (LLAMA_3_2 | {"layer_types": ["full_attention"] * 4}, "all 28 layers, but it is 4 long"),
        (LLAMA | {"layer_types": ["full_attention"]}, "all 2 layers, but it is 1 long"),
        (LLAMA_3_2 | {"rope_scaling": {"type": "linear", "factor": 1e999}}, "`factor` of inf"),
        (LLAMA | {"rope_scaling": {"factor": {"__float__": "Infinity"}}}, "`factor` of inf"),
    ],
)
def test_a_config_that_cannot_be_sized(plan, config, message):
    assert message in plan(config)


def test_a_missing_file(plan, tmp_path):
    assert "no file or folder" in plan(LLAMA, path=tmp_path / "absent.json")


def test_sizes_in_millions_and_in_per_cent(plan, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**25})
    output = plan(LLAMA, "--context", "1M", "--budget", "50%").text
    assert "At 1,048,576 tokens" in output and "Longest context in 16.0 MiB" in output
    shape = {"n_layers": 1, "n_kv_heads": 1, "head_dim": 16, "grow": True}
    assert Pool(**shape, max_bytes="12.5 %").max_bytes == 2**22
    for wrong in "101%", "0%", "5k%":
        with pytest.raises(ValueError, match="`max_bytes`"):
            Pool(**shape, max_bytes=wrong)


def test_the_advice_on_recent_tokens_gives_their_size(plan):
    sizes = (KVCache(**SHAPE, key_bits=8, value_bits=4, recent=n).nbytes for n in (64, None))
    more = show_bytes(next(sizes) - next(sizes))
    assert f"run with --recent 64: for {more} more" in plan(LLAMA, "--context", "2k").text
