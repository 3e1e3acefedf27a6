"""Changed weights, interrupts, threads and odd calls under attach: right, a miss, or a refusal."""

import gc
import pickle
import threading
from contextlib import suppress

import mlx.core as mx
import mlx.nn as nn
import pytest
from interrupts import interrupt_everywhere
from lm_interrupts import interrupt_actions
from lm_support import PROMPT, assert_continues, fed, greedy, last_logits, merged, small
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import cache as stock
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import assert_no_page_is_lost

from kvcache import CacheOverflowError, KVCacheError, RollbackError
from kvcache.lm import PromptCache, attach, detach
from kvcache.lm.hooks import attachment_of
from kvcache.model import weights

HELD, ASKED = PROMPT[:20], PROMPT[:22]
MISS = None, ASKED
placements = pytest.mark.parametrize("options", [{}, {"max_bytes": "1MB"}], ids=["own", "pooled"])


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


def retrain(model):
    model.load_weights(tree_flatten(small(model.model_type, seed=1).parameters()))


CHANGES = {
    "load_weights": retrain,
    "adapter": lambda model: linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2, "dropout": 0}),
    "quantize": lambda model: nn.quantize(model, 32, 8),
    "set_dtype": lambda model: model.set_dtype(mx.float16),
}


def reused(stored):
    return len(ASKED) - len(stored.fetch_nearest_cache("m", ASKED)[1])


@placements
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_older_is_reused_after_the_weights_change(attached, tmp_path, options, change):
    model, stored, path = attached(**options), PromptCache(), str(tmp_path / "p.safetensors")
    attached()  # A twin, which keeps the older weights in use.
    live = fed(model, HELD)
    stock.save_prompt_cache(path, live)
    stored.insert_cache("m", HELD, fed(model, HELD))
    fetched, _ = stored.fetch_nearest_cache("m", ASKED)
    CHANGES[change](model)
    assert stored.fetch_nearest_cache("m", ASKED) == MISS
    for older in (live, stock.load_prompt_cache(path)):
        stored.insert_cache("m", HELD, older)
        assert stored.fetch_nearest_cache("m", ASKED) == MISS
    with pytest.raises(KVCacheError, match="other weights"):
        model(mx.array([[1]]), cache=fetched)
    stored.insert_cache("m", HELD, fed(model, HELD))
    caches, rest = stored.fetch_nearest_cache("m", ASKED)
    assert_continues(model, caches, HELD, rest, 0.02 if change == "set_dtype" else 1e-4)


@placements
def test_a_live_cache_goes_on_with_a_warning_and_is_never_stored(attached, options):
    model, stored = attached(**options), PromptCache()
    caches, first = fed(model, HELD[:-1]), model.parameters()
    retrain(model)
    with pytest.raises(RollbackError, match="other weights"):
        trim_prompt_cache(caches, 1)
    with pytest.warns(UserWarning, match="never be stored"):
        model(mx.array([HELD[-1:]]), cache=caches)
    for _ in range(2):
        stored.insert_cache("m", HELD, caches)
        assert reused(stored) == 0
        model.update(first)
    trim_prompt_cache(caches, len(HELD))
    model(mx.array([HELD]), cache=caches)
    stored.insert_cache("m", HELD, caches)
    assert reused(stored) == 20


@placements
def test_equal_weights_loaded_again_are_the_same_weights(attached, options):
    model, stored = attached(**options), PromptCache()
    stored.insert_cache("m", HELD, fed(model, HELD))
    model.update(small("lfm2").parameters())
    assert_continues(model, stored.fetch_nearest_cache("m", ASKED)[0], HELD)


@pytest.mark.filterwarnings("error")
def test_a_model_that_reassigns_its_weights_in_every_pass_keeps_its_prompts(build):
    model, stored = build("gemma3n", max_bytes="1MB"), PromptCache()
    caches = fed(model, HELD[:-1])
    model(mx.array([[1]]))
    model(mx.array([HELD[-1:]]), cache=caches)
    stored.insert_cache("m", HELD, caches)
    assert reused(stored) == 20


@pytest.mark.filterwarnings("error")
def test_an_interrupt_while_those_weights_are_put_back_does_not_lose_them(build, monkeypatch):
    model, stored, put_back = build("gemma3n", attached=True), PromptCache(), weights._put_back
    caches = fed(model, HELD[:-2])

    def interrupted(kept):
        monkeypatch.setattr(weights, "_put_back", put_back)
        put_back(kept[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(weights, "_put_back", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(mx.array([HELD[-2:-1]]), cache=caches)
    model(mx.array([HELD[-1:]]), cache=caches)
    stored.insert_cache("m", HELD, caches)
    assert reused(stored) == 20


def test_a_model_that_counts_its_keys_is_right_up_to_a_window_and_refused_past_it(build):
    model = build("afm7", window=16, keep=4)
    caches = fed(model, PROMPT[:15])
    got = last_logits(model, PROMPT[15:16], caches)
    assert mx.allclose(got, last_logits(build("afm7"), PROMPT[:16]), atol=1e-4)
    with pytest.raises(CacheOverflowError, match="past a window of 16"):
        last_logits(model, [1], caches)
    assert caches[0].offset == 16 and not caches[0].model_cache.mid_step


@placements
@pytest.mark.parametrize("limit", ["n_sequences", "n_bytes"])
def test_an_emptied_prompt_cache_is_empty_also_of_what_was_live_or_saved(
    attached, tmp_path, options, limit
):
    model, stored, path = attached(**options), PromptCache(), str(tmp_path / "p.safetensors")
    stored.insert_cache("m", HELD, live := fed(model, HELD))
    stock.save_prompt_cache(path, live)
    stored.trim_to(**{limit: 0})
    assert reused(stored) == 0
    for older in (live, stock.load_prompt_cache(path)):
        stored.insert_cache("m", HELD, older)
        assert reused(stored) == 0
    stored.insert_cache("m", HELD, fed(model, HELD))
    assert reused(stored) == 20


def test_prompt_caches_on_one_pool_do_not_see_or_empty_each_other(attached):
    model, first, second = attached(max_bytes="1MB"), PromptCache(), PromptCache()
    first.insert_cache("m", HELD, fed(model, HELD))
    second.insert_cache("m", HELD[:9], fed(model, HELD[:9]))
    assert reused(second) == 9
    second.trim_to(n_sequences=0)
    assert (reused(first), reused(second)) == (20, 0)


def test_the_reports_pool_is_the_one_in_use_and_clear_covers_live_and_saved_caches(tmp_path):
    model, stored, path = small("llama"), PromptCache(), str(tmp_path / "p.safetensors")
    report = attach(model, max_bytes="1MB")
    model.set_dtype(mx.float16)
    stored.insert_cache("m", HELD, live := fed(model, HELD))
    stock.save_prompt_cache(path, live)
    assert reused(stored) == 20
    report.pool.clear()
    for older in (live, stock.load_prompt_cache(path)):
        stored.insert_cache("m", HELD, older)
    assert reused(stored) == 0
    detach(model)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_loaded_cache_joins_a_pooled_models_batch_and_its_prompt_cache(attached, tmp_path, name):
    path, stored = str(tmp_path / "p.safetensors"), PromptCache()
    stock.save_prompt_cache(path, fed(attached(name), HELD))
    model = attached(name, max_bytes="1MB")
    generator = BatchGenerator(model, max_tokens=1)
    generator.insert([ASKED[20:], [4, 5]], caches=[stock.load_prompt_cache(path), None])
    wanted = greedy(model, ASKED, 1) + greedy(model, [4, 5], 1)
    assert [response.token for response in generator.next_generated()] == wanted
    stored.insert_cache("m", HELD, stock.load_prompt_cache(path))
    caches, rest = stored.fetch_nearest_cache("m", ASKED)
    assert caches[0].model_cache.pooled
    assert_continues(model, caches, HELD, rest)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_calls_made_layer_by_layer_count_once_each_or_are_refused(attached, name):
    model = attached(name)
    caches = fed(model, HELD)
    for cache in caches:
        cache.trim(1), cache.trim(1), cache.trim(2)
    batch = merged([caches, fed(model, [1])])
    rows = list(zip(*[(c.extract(0), c.extract(1), c.extract(0)) for c in batch], strict=True))
    for row, held in zip(rows, (HELD[:16], [1], HELD[:16]), strict=True):
        assert_continues(model, list(row), held)
    caches[0].trim(1)
    with pytest.raises(KVCacheError, match=r"trim\(1\) and another trim\(2\)"):
        caches[1].trim(2)
    assert_continues(model, caches, HELD[:15])


def test_a_worker_that_fails_between_layers_and_ends_blocks_nobody(attached, monkeypatch):
    model = attached(max_bytes="1MB")
    caches, held = fed(model, HELD), []
    mx.eval([cache.state for cache in caches])

    def work():
        held.append(make_prompt_cache(model))
        with suppress(ZeroDivisionError):
            model(mx.array([PROMPT]), cache=held[0])

    with monkeypatch.context() as patch:
        patch.setattr(type(model.layers[1].feed_forward), "__call__", lambda *_: 1 / 0)
        (worker := threading.Thread(target=work)).start()
        worker.join()
    assert_continues(model, caches, HELD)
    trim_prompt_cache(held[0], 0)
    assert_continues(model, held[0], [])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("layer", [0, 1])
def test_compiling_one_layer_is_refused_and_the_cache_recovers(attached, monkeypatch, name, layer):
    model = attached(name, max_bytes="1MB")
    caches, kind = fed(model, HELD), type(model.layers[layer])

    def compiled(self, x, *args, own=kind.__call__, **kwargs):
        def call(x):
            return own(self, x, *args, **kwargs)

        return (mx.compile(call) if self is model.layers[layer] else call)(x)

    with monkeypatch.context() as patch, pytest.raises(KVCacheError, match=r"mx\.compile"):
        patch.setattr(kind, "__call__", compiled)
        model(mx.array([[1]]), cache=caches)
    trim_prompt_cache(caches, 0)
    assert_continues(model, caches, HELD)


def test_a_failed_probe_is_forgotten_when_the_weights_are_put_back(attached):
    model = attached("llama", max_bytes="1MB")
    norm = model.model.norm
    good, norm.weight = norm.weight, mx.ones((3,))
    with pytest.raises(ValueError, match="cannot be honoured"):
        make_prompt_cache(model)
    norm.weight = good
    assert make_prompt_cache(model)[0].model_cache.pooled


@placements
def test_a_window_widened_after_attach_is_followed_or_refused(build, options):
    model, plain, stored = build(attached=True, **options), build(), PromptCache()
    stored.insert_cache("m", HELD, older := fed(model, HELD))
    model.model.window_size = plain.model.window_size = 16
    with pytest.raises(ValueError, match="window of 16, but layer 0 of its cache keeps 8"):
        fed(model, HELD)
    model.args.sliding_window = plain.args.sliding_window = 16
    assert greedy(model, PROMPT, 3) == greedy(plain, PROMPT, 3) and reused(stored) == 0
    with pytest.raises(ValueError, match="window 8 against the model's 16"):
        model(mx.array([[1]]), cache=older)


def test_kv_bits_reaches_layers_inside_a_cache_list(attached, tmp_path):
    model, path = attached("falcon_h1", changes={"head_dim": 32}), str(tmp_path / "p.safetensors")
    stock.save_prompt_cache(path, fed(model, HELD))
    for caches in (fed(model, HELD), stock.load_prompt_cache(path)):
        greedy(model, [1], 2, prompt_cache=caches, kv_bits=4, quantized_kv_start=0)
        assert caches[0][1].model_cache.kv.options["key_bits"] == 4


def test_pickling_an_attached_model_says_what_to_do(attached):
    model = attached()
    with pytest.raises(TypeError, match=r"detach\(model\) first"):
        pickle.dumps(model)
    detach(model)
    assert mx.array_equal(
        last_logits(pickle.loads(pickle.dumps(model)), HELD), last_logits(model, HELD)
    )


def test_options_of_a_pool_need_its_size(attached):
    for options in ({"grow": True}, {"disk": "prompts"}, {"disk_bytes": "1GB"}):
        with pytest.raises(ValueError, match=rf"{next(iter(options))}.*max_bytes"):
            attached(**options)
    pool = attachment_of(attached(max_bytes="64MB", grow=True)).pool
    assert pool.nbytes < pool.max_bytes / 10


class AdapterLines(set):
    """The core's own tests interrupt its other files."""

    def __contains__(self, place):
        ours = "/lm/" in place[0] or place[0].endswith(("/cache.py", "/planner.py"))
        return not ours or super().__contains__(place)


def test_an_interrupted_attach_or_detach_leaves_a_model_that_is_right():
    class Outermost(set):
        def __contains__(self, place):
            return not place[0].endswith("hooks.py")

    def check(model):
        assert_continues(model, fed(model, HELD[:3]), HELD[:3])
        detach(model)
        assert type(model) is own_class and "make_cache" not in vars(model)

    own_class = type(model := small("mamba2", num_hidden_layers=1))
    interrupt_everywhere(
        lambda: detach(model) or model,
        lambda m: (attach(m), detach(m)),
        check,
        Outermost(),
        sample=2,
    )


def test_an_interrupt_at_any_line_leaves_the_last_whole_step(attached):
    seen = AdapterLines()
    for name, options in (("lfm2", {"max_bytes": "1MB"}), ("mamba2", {}), ("llama", {})):
        model = attached(name, **options)
        interrupt_actions(model, seen, sample=4)
        if options:
            gc.collect()
            assert_no_page_is_lost(attachment_of(model).pool)
