// The walk that the copying kernels share. A thread takes KV_BATCH elements, KV_THREADS
// apart, so that loads coalesce without asking any alignment of the caller's arrays.
#pragma once

#include "base.h"

namespace kv {

METAL_FUNC int64_t first_element(uint group, uint member) {
  return int64_t(group) * (KV_THREADS * KV_BATCH) + member;
}

// How far past `first` this thread may go, as a 32-bit number.
METAL_FUNC int elements_left(int64_t size, int64_t first) {
  return size - first < KV_THREADS * KV_BATCH ? int(size - first) : KV_THREADS * KV_BATCH;
}

} // namespace kv
