"""One rank of a pipeline of two. Arguments: a folder that holds hosts.json, and the rank."""

import os
import sys

import architectures
import mlx.core as mx
import tiny_models
from architectures import distance, one_row
from lm_support import PROMPT, greedy

import kvcache.lm

folder, rank = sys.argv[1:]
os.environ |= {"MLX_HOSTFILE": f"{folder}/hosts.json", "MLX_RANK": rank}
mx.disable_compile()  # It takes seconds on the CPU, and two ranks would write the same files.
group = mx.distributed.init(strict=True, backend="ring")


def asked(model, stored, prompt):
    """The reply, and how many tokens were reused. Chunks leave their logits unevaluated."""
    caches, rest = stored.fetch_nearest_cache("m", prompt)
    caches = caches or model.make_cache()
    reply = greedy(model, rest, 3, prompt_cache=caches, prefill_step_size=16)
    stored.insert_cache("m", prompt + reply, caches)
    return reply, len(prompt) - len(rest)


# The second has only a recurrent layer on the rank that sends, and only attention on the other.
for name, n_layers in ("deepseek_v32", 3), ("qwen3_5", 2):
    model = tiny_models.build(name, num_hidden_layers=n_layers)
    logits, batch = one_row(model), architectures.batch(model)
    first = greedy(model, PROMPT[:40], 3)
    second = greedy(model, longer := [*PROMPT[:40], *first, 5, 6], 3)
    model.model.pipeline(group)
    report, stored = kvcache.lm.attach(model, max_bytes="8MB"), kvcache.lm.PromptCache()
    assert report.n_layers + report.n_recurrent == len(model.layers) < n_layers and not report.kept
    assert distance(one_row(model), logits) < 1e-4
    assert distance(architectures.batch(model), batch) < 1e-4
    assert asked(model, stored, PROMPT[:40]) == (first, 0)
    assert asked(model, stored, longer) == (second, 43)
    if rank == "1":
        report.pool.clear()
    assert asked(model, stored, longer) == (second, 0)

    earlier = report.pool.weights
    if rank == "1":
        model.layers[0].input_layernorm.weight = 2 * model.layers[0].input_layernorm.weight
    assert kvcache.lm.attach(model, max_bytes="8MB").pool.weights != earlier
