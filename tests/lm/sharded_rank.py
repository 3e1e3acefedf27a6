"""One rank of a tensor-parallel run. Arguments: a folder that holds hosts.json, and the rank."""

import os
import sys

import mlx.core as mx
import tiny_models
from architectures import one_row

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
