"""Telling one set of weights from another."""

import copy
import gc
import weakref
from collections import OrderedDict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

import kvcache.lm
from kvcache.model import weights
from kvcache.model.weights import Watch, digest

SHAPE = dict(hidden_size=64, num_hidden_layers=2, intermediate_size=64, num_attention_heads=2)


def build(**more):
    mx.random.seed(0)
    options = dict(model_type="llama", rms_norm_eps=1e-5, vocab_size=300, **SHAPE)
    return llama.Model(llama.ModelArgs(**options | more))


def add_lora(model):
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.0})


def reorder(model):
    model.model.layers.reverse()


def reload(model):
    model.load_weights([(name, w + 1) for name, w in tree_flatten(model.parameters())])


def halve_heads(model):
    projection = model.layers[0].self_attn.k_proj
    projection.weight = projection.weight[:32]


CHANGES = [
    reload,
    add_lora,
    reorder,
    halve_heads,
    nn.quantize,
    lambda model: model.set_dtype(mx.bfloat16),
    lambda model: model.update({"model": {"norm": {"weight": mx.zeros(64)}}}),
    lambda model: model.shard(mx.distributed.init()),
    lambda model: setattr(model.layers[1].mlp.up_proj, "bias", mx.ones(64)),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_although_the_old_weights_live_on(change):
    model = build()
    old = model.parameters(), model.modules()
    watch, name = Watch(model), digest(model)
    assert watch.unchanged()
    change(model)
    assert not watch.unchanged() and not watch.unchanged() and old
    assert Watch(model).unchanged()
    assert digest(model) != name


class Sublist(list):
    pass


def rename(held, old, new):
    held[new] = held.pop(old)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda a, b: [a, None], lambda m: m.held.reverse()),
        (lambda a, b: [[a, b], []], lambda m: m.held[1].append(m.held[0].pop())),
        (lambda a, b: {"before": a}, lambda m: rename(m.held, "before", "after")),
        (lambda a, b: a, lambda m: rename(m, "held", "_held")),
        (lambda a, b: OrderedDict(v=a), lambda m: m.held.update(v=-m.held["v"])),
        (lambda a, b: [Sublist([a, b])], lambda m: m.held[0].reverse()),
    ],
)
def test_a_weight_counts_by_its_place_in_any_container(make, change):
    model, alive = build(), (mx.ones(4), mx.zeros(4))
    model.layers[0].mlp.held = make(*alive)
    watch = Watch(model)
    assert watch.unchanged()
    change(model.layers[0].mlp)
    assert not watch.unchanged()


def test_an_adapters_scale_counts():
    add_lora(model := build())
    watch, name = Watch(model), digest(model)
    model.layers[-1].self_attn.q_proj.scale = 3.0
    assert not watch.unchanged() and digest(model) != name


def test_running_attaching_and_private_arrays_change_nothing():
    model = build()
    watch, name = Watch(model), digest(model)
    kvcache.lm.attach(model)
    mx.eval(model(mx.array([[1, 2]]), cache=model.make_cache()))
    model.layers[0]._mask = mx.ones(3)
    model.eval().freeze()
    assert watch.unchanged() and digest(model) == name


def test_a_watch_keeps_nothing_alive():
    model = build()
    watch, weight = Watch(model), weakref.ref(model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None and not watch.unchanged()


def test_the_name_follows_contents_and_config():
    model = build()
    assert digest(model).startswith("llama:")
    assert digest(model) == digest(build()) == digest(copy.deepcopy(model))
    assert digest(model) != digest(build(rope_theta=5e5))
    name = digest(model)
    model.update(tree_map(lambda w: mx.contiguous(w.T).T, model.parameters()))
    assert digest(model) == name


def holding(words):
    module = nn.Module()
    module.weight = mx.array(words.copy())
    return module


@pytest.mark.parametrize("shape", [(3, 5), (97, 1031), (2, 40, 1024)])
def test_one_bit_or_a_swap_changes_the_name(shape, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 2**17)
    monkeypatch.setattr(weights, "_BYTES_IN_FLIGHT", 2**18)
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**32, shape, np.uint32)
    variants = [words, words[::-1], words[..., ::-1], np.roll(words, 2), np.roll(words, 4096)]
    for place in (0, words.size - 1, *rng.choice(words.size - 3, 6, replace=False) + 1):
        variants.append(flipped := words.copy())
        flipped.flat[place] ^= 1 << int(rng.integers(32))
    variants.append(signs := words.copy())
    signs.flat[[1, 3]] ^= 1 << 31  # These two would cancel in a sum of products.
    assert len({digest(holding(v)) for v in variants}) == len(variants)


def test_the_device_computes_what_numpy_does():
    words = np.random.default_rng(1).integers(0, 2**64, (5, 2048), np.uint64)
    keys = np.frombuffer(weights.hashlib.shake_128(b"kvcache").digest(8 * 2048), "<u8")
    expected = weights._mixed(words, keys, np.uint64(0x9E3779B97F4A7C15)).sum(axis=1)
    (found,) = weights._summaries([mx.array(words)])
    assert found.tobytes() == expected.tobytes()
