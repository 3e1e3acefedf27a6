"""What programs do with the layers of a list: either it is right, or it is refused."""

import copy
import runpy
from pathlib import Path

import mlx.core as mx
import pytest
from lm_support import assert_continues, fed, last_logits, merged, small, text
from mlx_lm.models import cache as stock
from mlx_lm.models.cache import make_prompt_cache

import kvcache.lm
from kvcache import RollbackError, StepError
from kvcache.lm import PromptCache

HELD = text(100)
every_kind = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma3_text", {"max_bytes": "1MB"}),
        ("lfm2", {}),
        ("mamba2", {"max_bytes": "1MB"}),
    ],
)


@every_kind
@pytest.mark.parametrize("snapshot", [copy.copy, copy.deepcopy])
def test_copies_made_layer_by_layer_are_snapshots(attached, name, options, snapshot):
    caches = fed(model := attached(name, **options), HELD)
    kept = [snapshot(layer) for layer in caches]
    assert_continues(model, caches, HELD, (1, 2, 3))
    assert {layer.offset for layer in kept} == {100}
    assert_continues(model, kept, HELD)
    assert_continues(model, caches, [*HELD, 1, 2, 3])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("n_trimmed", [0, 3])
def test_a_state_that_is_no_snapshot_is_refused(attached, name, n_trimmed):
    caches = fed(model := attached(name), HELD)
    states = [layer.state for layer in caches]
    assert_continues(
        model, [type(c).from_state(s) for c, s in zip(caches, states, strict=True)], HELD
    )
    stock.trim_prompt_cache(caches, n_trimmed)
    model(mx.array([[1, 2, 3]]), cache=caches)
    with pytest.raises(StepError, match=r"no snapshot.*fork"):
        [type(layer).from_state(state) for layer, state in zip(caches, states, strict=True)]
    with pytest.raises(AttributeError, match=r"`state` cannot be assigned.*fork"):
        caches[-1].state = states[-1]


@every_kind
@pytest.mark.parametrize("peeked", [0, 1])
def test_a_look_at_one_layer_does_not_outlast_a_change(attached, name, options, peeked):
    model = attached(name, **options)
    batch = merged([fed(model, HELD), fed(model, HELD[:7])])
    batch[peeked].extract(0)
    for layer in batch:
        layer.filter([1])
    assert_continues(model, [layer.extract(0) for layer in batch], HELD[:7])


def test_a_list_of_layers_from_two_caches_is_refused(attached):
    caches = fed(model := attached("llama"), HELD)
    caches[0].extract(0).trim(5)
    with pytest.raises(StepError, match="different caches"):
        last_logits(model, [1], [layer.extract(0) for layer in caches])
    assert_continues(model, copy.deepcopy(caches), HELD)


def test_trimming_the_layers_before_an_early_exit_is_refused(build):
    caches = fed(model := build("llama", attached=True), HELD)
    hidden = model.model.embed_tokens(mx.array([[1]]))
    for layer, cache in zip(model.layers[:2], caches, strict=False):
        hidden = layer(hidden, None, cache)
    with pytest.raises(StepError, match=r"Only 2 of 4 layers.*trimmed by 1.*trim\(0\)"):
        caches[0].trim(1)
    stock.trim_prompt_cache(caches, 0)
    assert_continues(model, caches, HELD)


def test_edits_of_keys_and_values_are_refused(attached):
    layer = fed(attached("llama"), HELD)[0]
    with pytest.raises(TypeError, match="would change nothing"):
        layer.values[..., 10:90, :] = 0
    with pytest.raises(TypeError, match="would change nothing"):
        layer.keys *= 2
    own = mx.array(layer.values)
    own[..., 10:90, :] = 0
    assert mx.array_equal(own[..., 90:, :], layer.values[..., 90:, :])


def test_the_stock_prompt_cache_misses_where_a_ring_cannot_go_back(attached):
    stored, model = stock.LRUPromptCache(), attached("gemma3_text")
    stored.insert_cache("m", HELD[:30], fed(model, HELD[:30]))
    stored.insert_cache("m", HELD, fed(model, HELD))
    caches, rest = stored.fetch_nearest_cache("m", [*HELD[:50], 95])
    assert len(rest) == 21
    assert_continues(model, caches, HELD[:30], rest)


def test_max_kv_size_is_accepted_where_it_is_the_window_already(attached):
    model = attached("llama", max_bytes="1MB", window=64, keep=4)
    assert kvcache.lm.kv_cache(make_prompt_cache(model, 64)).pool is not None
    with pytest.raises(ValueError, match="window=32, keep=4"):
        make_prompt_cache(model, 32)


def test_max_kv_size_is_honoured_in_another_librarys_function(attached):
    def their_cache(model, max_kv_size=None):
        return model.make_cache()

    assert kvcache.lm.kv_cache(their_cache(attached("llama"), 32)).options["window"] == 32


def test_caches_that_compare_by_value_can_be_stored(attached):
    class Comparing(stock.KVCache):
        def __eq__(self, other):
            return self.offset == other.offset

    model, stored = small("llama"), PromptCache()
    model.make_cache = lambda: [Comparing(), Comparing()]
    kvcache.lm.attach(model)
    stored.insert_cache("m", HELD, fed(model, HELD))
    assert stored.fetch_nearest_cache("m", [*HELD, 1])[1] == [1]
    model.set_dtype(mx.float16)
    assert stored.fetch_nearest_cache("m", [*HELD, 1])[0] is None
    kvcache.lm.detach(model)


@every_kind
def test_forks_and_trims_by_row(attached, name, options):
    caches = fed(model := attached(name, **options), HELD)
    batch = kvcache.lm.fork(caches, [0, 0, 0])
    model(mx.array([[1, 2], [3, 4], [5, 6]]), cache=batch)
    kvcache.lm.trim(batch, [0, 1, 4])
    assert kvcache.lm.kv_cache(batch).offsets == [102, 101, 98]
    for row, held in enumerate([[*HELD, 1, 2], [*HELD, 3], HELD[:98]]):
        assert_continues(model, kvcache.lm.fork(batch, [row]), held)
    if name == "gemma3_text":
        with pytest.raises(RollbackError):
            kvcache.lm.trim(batch, [0, 0, 50])
    assert_continues(model, kvcache.lm.fork(caches), HELD)


def test_a_hybrid_whose_keys_alone_were_trimmed_is_refused(attached):
    caches = fed(model := attached("lfm2"), HELD)
    kvcache.lm.kv_cache(caches).trim(2)
    with pytest.raises(StepError, match=r"state is at \[100\].*trimmed to \[98\]"):
        last_logits(model, [1], caches)


def test_lists_that_are_not_one_models_are_refused(attached):
    with pytest.raises(ValueError, match="attach"):
        kvcache.lm.fork(fed(small("llama"), [1]), [0])
    with pytest.raises(TypeError, match="unexpected keyword argument 'bits'"):
        attached("llama", bits=4)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_beam_search_example_finds_what_a_search_without_a_cache_finds(attached, name):
    search = runpy.run_path(Path(__file__).parents[2] / "examples/beam_search.py")["beam_search"]
    model, beams = attached(name, max_bytes="1MB"), [(0.0, [])]
    for _ in range(4):
        scored = [(score, beam, last_logits(model, HELD[:9] + beam)) for score, beam in beams]
        every = [
            (score + logprob, [*beam, token])
            for score, beam, logits in scored
            for token, logprob in enumerate((logits - mx.logsumexp(logits)).tolist())
        ]
        beams = sorted(every, reverse=True)[:3]
    assert search(model, HELD[:9], width=3, n_tokens=4) == [beam for _, beam in beams]
