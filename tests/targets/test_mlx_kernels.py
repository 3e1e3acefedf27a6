"""MLX's own kernels run on Macs every day. So if they are right on the emulator, its simdgroup
operations and its tile layout are Apple's. Their text comes from the installed headers.
"""

import re

import mlx.core as mx
import numpy as np
import pytest
from emulator import metal_rules
from reference import attention

# What they use of Metal, beyond what our kernels do.
_MORE_METAL = """
#define STEEL_CONST static constexpr
#define STEEL_PRAGMA_UNROLL
typedef unsigned long size_t;
struct int2 { int x, y; int2(int x, int y) : x(x), y(y) {} };
struct short2 { short x, y; };
template <int N> struct Int { constexpr operator int() const { return N; } };
template <typename T> struct Limits { static constexpr T finite_min = -__FLT_MAX__; };
template <typename P> struct Pointee;
template <typename T> struct Pointee<T*> { typedef T type; };
template <typename P> using pointer_element_t = typename Pointee<P>::type;
namespace fast { inline float exp(float x) { return __builtin_expf(x); } }
namespace metal {
using ::simdgroup_matrix;
template <typename T, int N> struct vec {
  T at[N];
  vec(T x = 0) { for (T& each : at) each = x; }
  T& operator[](int i) { return at[i]; }
  const T& operator[](int i) const { return at[i]; }
};
}
inline float simd_max(float x) {
  for (ushort mask = 1; mask < 32; mask *= 2) x = max(x, simd_shuffle_xor(x, mask));
  return x;
}
"""


def from_header(name, first, last):
    text = re.sub(r"//.*", "", (metal_rules.MLX_KERNELS / name).read_text())
    return re.search(f"{first}.*?{last}.*?\n}}\n", text, re.DOTALL)[0]


@pytest.fixture
def run(emulated, monkeypatch):
    """Without the house rules, which MLX's kernels need not keep."""
    for rule in ("check_variant", "check_launch"):
        monkeypatch.setattr(metal_rules, rule, lambda *args: None)

    def launch(header, body, inputs, shape, groups, threads):
        header = _MORE_METAL + re.sub(r"\[\[.*?\]\]", "", header)
        kernel = emulated.Kernel("theirs", list(inputs), ["out"], body, header, False)
        return kernel(
            inputs=list(map(mx.array, inputs.values())),
            output_shapes=[shape],
            output_dtypes=[mx.float32],
            grid=(groups[0] * threads, groups[1], 1),
            threadgroup=(threads, 1, 1),
        )[0]

    return launch


def test_sdpa_vector(run):
    header = from_header("sdpa_vector.h", "constant bool has_mask", "void sdpa_vector\\(")
    header = header.replace("do_causal [[", "do_causal = true; int causal_id [[")
    header = re.sub(r"^constant (\w+) (\w+) \[\[", r"\1 \2 = 0 [[", header, flags=re.MULTILINE)
    header = header.replace("threadgroup U", "EMULATED_THREADGROUP_ARRAY U")
    header = header.replace("[[kernel]]", "static")
    given = {name: name for name in ("queries", "keys", "values", "out")}
    given |= {"gqa_factor": "2", "N": "70", "scale": "0.125f"}
    given |= {f"{side}_head_stride": "70 * 64" for side in "kv"}
    given |= {f"{side}_seq_stride": "64" for side in "kv"}
    given |= {"tid": "threadgroup_position_in_grid", "tpg": "threadgroups_per_grid"}
    given |= {"simd_gid": "simdgroup_index_in_threadgroup", "simd_lid": "thread_index_in_simdgroup"}
    signature = header.partition("void sdpa_vector(")[2].partition("{")[0]
    arguments = ", ".join(given.get(name, "0") for name in re.findall(r"(\w+)\s+\[\[", signature))
    # A template's static arrays cannot be put in a section, so it becomes a plain function.
    header = re.sub(r"template <.*>", "typedef float T; const int D = 64, V = 64;", header)

    rng = np.random.default_rng(0)
    shapes = {"queries": (4, 3, 64), "keys": (2, 70, 64), "values": (2, 70, 64)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    out = run(header, f"sdpa_vector({arguments});", inputs, (4, 3, 64), (4, 3), 1024)
    np.testing.assert_allclose(out, attention(*inputs.values()), atol=1e-5)


_PRODUCT = """
const short2 at = BaseMMAFrag<float, 8, 8>::get_coord(thread_index_in_simdgroup);
MMATile<float, 2, 3> left;
MMATile<float, 3, 2> right;
MMATile<float, 2, 2> product;
left.load<float, 1, 1>(a + at.y * 24 + at.x, 24);
right.load<float, 1, 1>(b + at.y * 16 + at.x, 16);
product.clear();
tile_matmad(product, left, right, product);
product.store<float, 1, 1>(out + at.y * 16 + at.x, 16);
"""


def test_the_tile_multiply(run):
    first = "template <typename T, int kFragRows_"
    header = from_header("steel/gemm/mma.h", first, "void tile_matmad")
    # C++ cannot tell apart two functions that differ only in an address space.
    header = header.replace("threadgroup U*", "volatile U*")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((16, 24), (24, 16)))
    out = run(header, _PRODUCT, {"a": a, "b": b}, (16, 16), (1, 1), 32)
    np.testing.assert_array_equal(out, a @ b)
