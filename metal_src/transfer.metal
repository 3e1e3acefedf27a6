// Copy runs of records between allocations, or between pages of one, whatever their format.
// Each run is the source's strip, slot and pitch, the same for the target, and a number of records.
// It is repeated over as many consecutive strips as the grid is high.
#include "elementwise.h"

KERNEL_BODY {
  kv::stamp(next_ticket, thread_position_in_grid);
  kv::stamp(next_source_ticket, thread_position_in_grid);
  const device int* run = runs + 7 * threadgroup_position_in_grid.z;
  const int64_t strip = threadgroup_position_in_grid.y;
  const int64_t words = KV_RECORD / sizeof(KV_WORD);
  const device KV_WORD* from = reinterpret_cast<const device KV_WORD*>(source) +
      ((run[0] + strip) * run[2] + run[1]) * words;
  device KV_WORD* to = reinterpret_cast<device KV_WORD*>(kv::writable(storage)) +
      ((run[3] + strip) * run[5] + run[4]) * words;

  const int64_t size = run[6] * words;
  const int64_t first =
      kv::first_element(threadgroup_position_in_grid.x, thread_index_in_threadgroup);
  KV_WORD held[KV_BATCH];
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    held[i] = first + i * KV_THREADS < size ? from[first + i * KV_THREADS] : KV_WORD(0);
  }
  UNROLL
  for (int i = 0; i < KV_BATCH; i++) {
    if (first + i * KV_THREADS < size) {
      to[first + i * KV_THREADS] = held[i];
    }
  }
}
