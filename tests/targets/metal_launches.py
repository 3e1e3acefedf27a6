"""Prints, as JSON, the launches of mlx-lm's own Metal kernels that tiny models make on a Mac.

mlx-lm looks for Metal when it is imported, so this needs a process of its own. No kernel runs.
"""

import json
import re
from pathlib import Path

import mlx.core as mx

launches = []


def metal_kernel(name, source, **_):
    def launch(template, output_shapes, output_dtypes, **_):
        sizes = {key: value for key, value in template if type(value) is int}
        launches.append({"kernel": name, "source": source, "sizes": sizes})
        return [*map(mx.zeros, output_shapes, output_dtypes)]

    return launch


def reaches_a_kernel(path):
    text = path.read_text("utf-8")
    imported = re.findall(r"^from \.(\w+) import", text, re.MULTILINE)
    imported += re.findall(r"^from \. import (\w+)", text, re.MULTILINE)
    others = (path.with_name(f"{name}.py") for name in imported)
    return bool(re.search(r"metal_kernel|\.\.kernels", text)) or any(map(reaches_a_kernel, others))


def main():
    mx.set_default_device(mx.cpu)
    mx.disable_compile()
    import mlx_lm  # Before the pretence, since it makes a stream on the default device.

    mx.fast.metal_kernel, mx.metal.is_available = metal_kernel, lambda: True
    mx.default_device = lambda: mx.gpu
    import tiny_models
    from mlx_lm.models.cache import make_prompt_cache

    found = {}
    for name in sorted({*tiny_models.architectures()} - {*tiny_models.UNBUILT}):
        path = Path(mlx_lm.models.__path__[0], f"{name}.py")
        if path.exists() and reaches_a_kernel(path):
            model = tiny_models.build(name)
            caches = make_prompt_cache(model)
            for tokens in [1, 2, 3], [4]:
                model(mx.array([tokens]), cache=caches)
            found[name] = launches.copy()
            launches.clear()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
