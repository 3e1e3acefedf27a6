"""The source that MLX really generates for a Metal kernel, obtained without Metal."""

import os
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

_metal_kernel = mx.fast.metal_kernel


def generated_source(definition, inputs, options):
    """`definition` holds the arguments of metal_kernel(), `options` those of the call."""
    kernel = _metal_kernel(**definition)
    # Only the dtype, the rank and being under 8 elements affect the text.
    stand_ins = [
        mx.zeros((8 if x.size >= 8 else 1,) + (1,) * (x.ndim - 1) if x.ndim else (), x.dtype)
        for x in inputs
    ]
    with tempfile.TemporaryDirectory() as folder:
        printed = Path(folder, "printed")
        sys.stdout.flush()
        real_stdout = os.dup(1)
        with printed.open("w") as file:
            os.dup2(file.fileno(), 1)
            try:
                mx.export_function(
                    lambda step: None,
                    lambda *arrays: kernel(inputs=list(arrays), verbose=True, **options),
                    *stand_ins,
                )
            finally:
                os.dup2(real_stdout, 1)
                os.close(real_stdout)
        return printed.read_text().split("```")[1]


def recording(found):
    """A metal_kernel() that runs nothing, and adds each launch's source to `found`."""

    def kernel(name, input_names, output_names, source, header, ensure_row_contiguous):
        definition = {k: v for k, v in locals().items() if k != "found"}

        def launch(*, inputs, **options):
            found.append(generated_source(definition, inputs, options))
            return list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))

        return launch

    return kernel
