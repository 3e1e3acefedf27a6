"""One rank of a tensor-parallel run, and then of two pipelines.

Arguments: a folder that holds hosts.json, and the rank.
"""

import os
import sys

import mlx.core as mx
import tiny_models
from architectures import batch, distance, one_row
from lm_support import PROMPT, greedy

import kvcache.lm

folder, rank = sys.argv[1:]
os.environ |= {"MLX_HOSTFILE": f"{folder}/hosts.json", "MLX_RANK": rank}
mx.disable_compile()  # Ranks would build the same functions at once, and MLX locks no files.
group = mx.distributed.init(strict=True, backend="ring")
model = tiny_models.build("mistral_sliding")
assert kvcache.lm.attach(model).path == "fused"
model.shard(group)  # After attach(), which is the harder order.
caches = model.make_cache()
mx.eval(model(mx.array([[1]]), cache=caches))
result = {"heads": mx.array(caches[0].keys.shape[1]), "logits": one_row(model)}
mx.save_safetensors(f"{folder}/{rank}.safetensors", result)


def asked(model, stored, prompt):
    """The reply, and how many tokens were reused. Chunks leave their logits unevaluated."""
    caches, rest = stored.fetch_nearest_cache("m", prompt)
    caches = caches or model.make_cache()
    reply = greedy(model, rest, 3, prompt_cache=caches, prefill_step_size=16)
    stored.insert_cache("m", prompt + reply, caches)
    return reply, len(prompt) - len(rest)


# The second has only a recurrent layer on the rank that sends, and only attention on the other.
for name in "deepseek_v32", "qwen3_5":
    model = tiny_models.build(name, num_hidden_layers=2)
    logits, batched = one_row(model), batch(model)
    first = greedy(model, PROMPT[:40], 3)
    second = greedy(model, longer := [*PROMPT[:40], *first, 5, 6], 3)
    model.model.pipeline(group)
    report, stored = kvcache.lm.attach(model, max_bytes="8MB"), kvcache.lm.PromptCache()
    assert report.n_layers + report.n_recurrent == 1 and not report.kept
    assert distance(one_row(model), logits) < 1e-4
    assert distance(batch(model), batched) < 1e-4
    assert asked(model, stored, PROMPT[:40]) == (first, 0)
    assert asked(model, stored, longer) == (second, 43)
    if rank == "1":
        report.pool.clear()
    assert asked(model, stored, longer) == (second, 0)

    earlier = report.pool.weights
    if rank == "1":
        model.layers[0].input_layernorm.weight = 2 * model.layers[0].input_layernorm.weight
    assert kvcache.lm.attach(model, max_bytes="8MB").pool.weights != earlier
