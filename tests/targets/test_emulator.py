"""The emulator notices the faults that it is there to notice."""

import mlx.core as mx
import pytest
from native import SANITIZE


def run(emulated, body):
    kernel = emulated.Kernel(
        "planted", ["x"], ["out"], body, "#define THREADGROUP_ARRAY threadgroup\n", False
    )
    options = {"output_shapes": [(63,)], "output_dtypes": [mx.float32]}
    return kernel(inputs=[mx.arange(64.0)], grid=(64, 1, 1), threadgroup=(64, 1, 1), **options)[0]


_SWAP = """
THREADGROUP_ARRAY float staged[64];
const uint t = thread_index_in_threadgroup;
staged[t] = x[t];
{barrier}
if (t < 63) out[t] = staged[63 - t];
"""


def test_a_missing_barrier_gives_a_wrong_result(emulated):
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup);"
    assert run(emulated, _SWAP.format(barrier=barrier)).tolist() == list(range(63, 0, -1))
    assert mx.isnan(run(emulated, _SWAP.format(barrier=""))).any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "if (thread_index_in_threadgroup < 32) "
            "threadgroup_barrier(mem_flags::mem_threadgroup);",
            "barrier",
        ),
        ("if (thread_index_in_threadgroup % 2) out[0] = simd_sum(x[0]);", "divergent"),
        ("const_cast<device float*>(x)[0] = 5.0f;", "write to the input `x`"),
        ("out[thread_index_in_threadgroup] = 1.0f;", "write outside `out`"),
        (
            "THREADGROUP_ARRAY float big[9000]; big[int(x[1])] = x[2]; out[0] = big[1];",
            "threadgroup bytes",
        ),
    ],
)
def test_a_faulty_kernel_fails(emulated, body, message):
    if SANITIZE and "outside" in message:
        pytest.skip("the sanitizer ends the process instead")
    with pytest.raises(AssertionError, match=message):
        run(emulated, body)


def test_a_float_does_not_narrow_to_bfloat_by_itself(emulated):
    with pytest.raises(RuntimeError, match="does not compile"):
        run(emulated, "bfloat16_t narrow = x[0];")
