// out = x. The host views every dtype as unsigned integers, so no bit can change.
#include "elementwise.h"

KERNEL_BODY {
  const int64_t first =
      kv::first_element(threadgroup_position_in_grid.x, thread_index_in_threadgroup);
  const int left = kv::elements_left(kv::element_count(x_shape, x_ndim), first);
  // All loads come before any store: the compiler cannot know that `out` is not `x`.
  KV_WORD held[KV_BATCH];
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    held[i] = i * KV_THREADS < left ? x[first + i * KV_THREADS] : KV_WORD(0);
  }
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    if (i * KV_THREADS < left) {
      out[first + i * KV_THREADS] = held[i];
    }
  }
}
