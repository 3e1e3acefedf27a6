// out = a * x + y, computed in float32.
#include "elementwise.h"

KERNEL_BODY {
  const int64_t first =
      kv::first_element(threadgroup_position_in_grid.x, thread_index_in_threadgroup);
  const int left = kv::elements_left(kv::element_count(x_shape, x_ndim), first);
  const float factor = a[0];
  float held[KV_BATCH];
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    const int64_t at = first + i * KV_THREADS;
    held[i] = i * KV_THREADS < left
        ? factor * static_cast<float>(x[at]) + static_cast<float>(y[at])
        : 0.0f;
  }
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    if (i * KV_THREADS < left) {
      out[first + i * KV_THREADS] = static_cast<KV_ELEMENT>(held[i]);
    }
  }
}
