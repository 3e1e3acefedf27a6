// Metal's names for an AMD GPU, whose compiler stands in for Apple's: see proxy.py.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define constant __constant
#define thread __private
#define threadgroup __local
#define METAL_FUNC __attribute__((always_inline)) inline

typedef unsigned char uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef half float16_t;
typedef uint uint2 __attribute__((ext_vector_type(2)));
typedef uint uint4 __attribute__((ext_vector_type(4)));
struct uint3 { uint x, y, z; };
struct float2 {
  float x, y;
  float2() = default;
  METAL_FUNC float2(float x, float y) : x(x), y(y) {}
};

template <typename To, typename From>
METAL_FUNC To as_type(From from) { return __builtin_bit_cast(To, from); }

struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  METAL_FUNC explicit bfloat16_t(float x) {
    const uint wide = as_type<uint>(x);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  METAL_FUNC explicit operator float() const { return as_type<float>(uint(bits) << 16); }
};

template <typename T> METAL_FUNC T min(T a, T b) { return b < a ? b : a; }
template <typename T> METAL_FUNC T max(T a, T b) { return a < b ? b : a; }
METAL_FUNC float min(float a, float b) { return __builtin_fminf(a, b); }
METAL_FUNC float max(float a, float b) { return __builtin_fmaxf(a, b); }
METAL_FUNC float rint(float x) { return __builtin_rintf(x); }
METAL_FUNC float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
namespace fast { METAL_FUNC float exp2(float x) { return __builtin_exp2f(x); } }
namespace precise {
METAL_FUNC float tanh(float x) { return 1.0f - 2.0f / (fast::exp2(2.88539f * x) + 1.0f); }
}

enum class mem_flags { mem_threadgroup, mem_device };
METAL_FUNC void simdgroup_barrier(mem_flags) { __asm__ volatile("" ::: "memory"); }
METAL_FUNC void threadgroup_barrier(mem_flags) { __asm__ volatile("s_barrier" ::: "memory"); }

// What Apple's GPU does in one instruction is one opaque line here.
METAL_FUNC bool simd_any(bool value) {
  uint out;
  __asm__ volatile("; simd_any %0, %1" : "=v"(out) : "v"(uint(value)));
  return out;
}

template <typename T>
METAL_FUNC T simd_shuffle_xor(T value, ushort) {
  T out;
  __asm__ volatile("; simd_shuffle_xor %0, %1" : "=v"(out) : "v"(value));
  return out;
}

METAL_FUNC float simd_sum(float value) {
  __asm__ volatile("; simd_sum %0" : "+v"(value));
  return value;
}

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  float2 elements;
  METAL_FUNC thread float2& thread_elements() thread { return elements; }
};
typedef simdgroup_matrix<float, 8, 8> Matrix;

METAL_FUNC void simdgroup_multiply_accumulate(thread Matrix& d, Matrix a, Matrix b, Matrix c) {
  __asm__ volatile("; simd_multiply %0, %1, %2, %3, %4, %5"
      : "+v"(c.elements.x), "+v"(c.elements.y)
      : "v"(a.elements.x), "v"(a.elements.y), "v"(b.elements.x), "v"(b.elements.y));
  d = c;
}

#define thread_index_in_threadgroup __builtin_amdgcn_workitem_id_x()
#define thread_index_in_simdgroup (thread_index_in_threadgroup % 32)
#define simdgroup_index_in_threadgroup (thread_index_in_threadgroup / 32)
#define threadgroup_position_in_grid \
  (uint3{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()})
#define thread_position_in_grid threadgroup_position_in_grid // Only tickets are stamped by it.
