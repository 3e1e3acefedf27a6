"""Fails, and says why, unless this Mac's GPU multiplies simdgroup matrices.

It uses nothing of kvcache, so a fault in our kernels cannot pass for a lack in the runner.
"""

import sys

import mlx.core as mx

_SQUARE = """
    metal::simdgroup_float8x8 given, square;
    metal::simdgroup_load(given, x, 8);
    metal::simdgroup_multiply(square, given, given);
    metal::simdgroup_store(square, out, 8);
"""

if not mx.metal.is_available():
    sys.exit("MLX finds no Metal device.")
device = mx.device_info()["device_name"]
kernel = mx.fast.metal_kernel(
    "probe", ["x"], ["out"], _SQUARE, "#include <metal_simdgroup_matrix>\n"
)
try:
    (out,) = kernel(
        inputs=[mx.array([1.0] * 64)],
        output_shapes=[(64,)],
        output_dtypes=[mx.float32],
        grid=(32, 1, 1),
        threadgroup=(32, 1, 1),
    )
    if out.tolist() != [8.0] * 64:
        sys.exit(f"{device} multiplies simdgroup matrices wrongly.")
except RuntimeError as error:
    sys.exit(f"{device} cannot run simdgroup matrices: {error}")
