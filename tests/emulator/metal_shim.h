// The part of Metal that the kernels use, as plain C++. Nothing else is declared, so a kernel that
// strays outside it fails here rather than on a Mac.
#pragma once

#define device
#define constant
#define thread
#define threadgroup
// Threadgroups run one after another, so a static array is threadgroup memory. Putting them all
// in one section lets the runtime poison and measure them.
#define EMULATED_THREADGROUP_ARRAY __attribute__((section("threadgroup_memory"))) static
#define METAL_FUNC inline
// Kernels are not optimized, and these run too often to be calls.
#define BUILT_IN __attribute__((always_inline)) inline

typedef unsigned char uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned long uint64_t;

struct uint3 { uint x, y, z; };
// MLX's CPU buffers are less aligned than Metal's. Under the sanitizers kernels always work on
// aligned copies, so there every vector load is checked.
#ifdef __SANITIZE_ADDRESS__
#define ALIGNED(n) alignas(n)
#else
#define ALIGNED(n)
#endif
struct ALIGNED(8) uint2 { uint x, y; };
struct ALIGNED(16) uint4 { uint x, y, z, w; };
struct float2 {
  float x, y;
  float2() = default;
  float2(float x, float y) : x(x), y(y) {}
};

template <typename To, typename From>
BUILT_IN To as_type(From from) {
  return __builtin_bit_cast(To, from); // As in Metal, the sizes must be equal.
}

// As in Metal, a float does not narrow to bfloat without a cast.
struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float x) {
    const uint wide = as_type<uint>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};

struct half {
  ushort bits;
  half() = default;
  explicit half(float x) {
    const uint wide = as_type<uint>(x) & 0x7fffffff;
    if (wide >= 0x47800000) {
      bits = wide > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (wide < 0x38800000) {
      bits = ushort(__builtin_rintf(as_type<float>(wide) * 0x1p24f));
    } else {
      bits = (wide - 0x38000000 + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= as_type<uint>(x) >> 16 & 0x8000;
  }
  explicit operator float() const {
    const uint rest = bits & 0x7fff;
    const float size = rest >= 0x7c00 ? as_type<float>(0x7f800000 | rest << 13)
                                      : as_type<float>(rest << 13) * 0x1p112f;
    return bits >> 15 ? -size : size;
  }
};
typedef half float16_t;

// Both arguments must have one type, since Metal finds mixed calls ambiguous.
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <> inline float min(float a, float b) { return __builtin_fminf(a, b); }
template <> inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
namespace fast { inline float exp2(float x) { return __builtin_exp2f(x); } }
namespace precise { inline float tanh(float x) { return __builtin_tanhf(x); } }

struct Position {
  uint3 thread_position_in_grid, threadgroup_position_in_grid, threadgroups_per_grid;
  uint thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
};

// Every lane offers a word and gets those of all 32. `site` tells call sites apart, so that lanes
// meeting in divergent code are caught.
struct Exchanged {
  const uint* words;
  uint lane;
};
extern "C" Exchanged emulator_exchange(uint word, int site);
extern "C" void emulator_barrier(int site);

enum class mem_flags { mem_threadgroup, mem_device };
inline void threadgroup_barrier(mem_flags, int site = __builtin_LINE()) { emulator_barrier(site); }

inline void simdgroup_barrier(mem_flags, int site = __builtin_LINE()) {
  emulator_exchange(0, site);
}

inline bool simd_any(bool value, int site = __builtin_LINE()) {
  static const uint none[32] = {};
  return __builtin_memcmp(emulator_exchange(value, site).words, none, sizeof(none));
}

template <typename T>
BUILT_IN T simd_shuffle_xor(T value, ushort mask, int site = __builtin_LINE()) {
  const Exchanged all = emulator_exchange(as_type<uint>(value), site);
  return as_type<T>(all.words[all.lane ^ mask]);
}

inline float simd_sum(float value, int site = __builtin_LINE()) {
  float sums[32];
  __builtin_memcpy(sums, emulator_exchange(as_type<uint>(value), site).words, sizeof(sums));
  for (int n = 16; n > 0; n /= 2) {
    for (int i = 0; i < n; i++) sums[i] += sums[i + n];
  }
  return sums[0];
}

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  float2 elements;
  float2& thread_elements() { return elements; }
};

extern "C" void emulator_multiply(const float2* a, const float2* b, float2* sum, int site);

BUILT_IN void simdgroup_multiply_accumulate(
    simdgroup_matrix<float, 8, 8>& d,
    simdgroup_matrix<float, 8, 8> a,
    simdgroup_matrix<float, 8, 8> b,
    simdgroup_matrix<float, 8, 8> c,
    int site = __builtin_LINE()) {
  emulator_multiply(&a.elements, &b.elements, &c.elements, site);
  d = c;
}
