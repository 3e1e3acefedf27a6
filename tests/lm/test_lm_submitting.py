"""When a pass hands its work to the device."""

import mlx.core as mx
import pytest
from lm_support import PROMPT, fed

from kvcache import Step


def submitted_layers(model, monkeypatch):
    """The layers whose attention a decoding step submits while the model is still running."""
    caches, outputs, submitted = fed(model, PROMPT[:5]), [], []
    attend, async_eval = Step.attend, mx.async_eval

    def attending(cache, layer, *args, **kwargs):
        outputs.append((layer, attend(cache, layer, *args, **kwargs)))
        return outputs[-1][1]

    def submitting(*arrays):
        submitted.extend(layer for layer, out in outputs if out is arrays[0])
        async_eval(*arrays)

    monkeypatch.setattr(Step, "attend", attending)
    monkeypatch.setattr(mx, "async_eval", submitting)
    model(mx.array([[7]]), cache=caches)
    assert outputs
    return submitted


@pytest.mark.parametrize(("n_layers", "wanted"), [(1, []), (2, [0]), (8, [1, 3, 5])])
def test_the_kernels_start_after_each_quarter_of_a_pass(
    target, attached, monkeypatch, n_layers, wanted
):
    model = attached("llama", changes={"num_hidden_layers": n_layers})
    assert submitted_layers(model, monkeypatch) == ([] if target == "ops" else wanted)


@pytest.mark.parametrize(("rollback", "wanted"), [(4, [0]), (0, [])])
def test_without_rollback_a_hybrid_starts_nothing_while_it_holds_its_old_state(
    kernels, attached, monkeypatch, rollback, wanted
):
    changes = {"num_hidden_layers": 4, "full_attention_interval": 2}
    model = attached("qwen3_next", changes=changes, rollback=rollback)
    assert submitted_layers(model, monkeypatch) == wanted
