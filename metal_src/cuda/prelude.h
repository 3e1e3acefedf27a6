// Metal's names in CUDA's terms, so that the same kernels compile for both.
#pragma once

#define device
#define constant
#define thread
#define threadgroup
#define THREADGROUP_ARRAY __shared__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define METAL_FUNC __device__ __forceinline__

#define threadgroup_position_in_grid blockIdx
#define threadgroups_per_grid gridDim
#define thread_position_in_grid \
  make_uint3(blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y, blockIdx.z)
#define thread_index_in_threadgroup threadIdx.x
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)
#define threadgroup_barrier(flags) __syncthreads()
#define simdgroup_barrier(flags) __syncwarp()

#if KV_COLUMNS
// Attention and scoring get the 128 registers that they have on an Apple GPU. MLX writes the kernel's signature.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(256, 2)
#endif

typedef unsigned short ushort;
typedef unsigned int uint;
typedef __nv_bfloat16 bfloat16_t;

template <typename To, typename From>
METAL_FUNC To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
METAL_FUNC T simd_shuffle_xor(T value, ushort mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

METAL_FUNC bool simd_any(bool value) {
  return __any_sync(~0u, value);
}

METAL_FUNC float simd_sum(float value) {
  UNROLL
  for (int mask = 16; mask > 0; mask /= 2) {
    value += __shfl_xor_sync(~0u, value, mask);
  }
  return value;
}

namespace kv {

namespace fast {
METAL_FUNC float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
} // namespace fast

namespace precise {
METAL_FUNC float tanh(float x) {
  return tanhf(x);
}
} // namespace precise

} // namespace kv
