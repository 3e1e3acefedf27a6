// A copy of a flat cache with new rows written into it.
//
// Rows are walked in ring order from the first new one, which visits each slot exactly once:
// the first `n_rows` take a new row, and the others keep what they had.
#include "placement.h"

KERNEL_BODY {
  const int64_t row_size = sizes[0];
  const int capacity = sizes[1];
  const int first_slot = sizes[2];
  const int first_row = sizes[3];
  const int n_rows = sizes[4];
  const int64_t at = thread_position_in_grid.x;
  if (at >= cache_shape[0]) {
    return;
  }
  const int row = int(at / row_size);
  if (row >= capacity) {
    out[at] = cache[at];
    return;
  }
  const int64_t target = kv::ring_slot(row, 0, first_slot, capacity) * row_size + at % row_size;
  if (row < n_rows) {
    out[target] = src[first_row * row_size + at];
  } else {
    out[target] = cache[target];
  }
}
