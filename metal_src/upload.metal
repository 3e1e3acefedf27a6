// Integers that arrive as the launch's own parameters: see kvcache/targets/carriers.py.
// Each input is a view whose ten strides hold two integers each. A threadgroup writes one integer,
// so the grid gives the length. Those past the last carrier are zero.
#include "base.h"

KERNEL_BODY {
  const uint at = threadgroup_position_in_grid.x;
  const uint carrier = at / 20;
  const uint axis = at % 20 / 2;
  const int64_t pair = carrier == 0 ? c0_strides[axis]
      : carrier == 1 ? c1_strides[axis]
      : carrier == 2 ? c2_strides[axis]
      : carrier == 3 ? c3_strides[axis]
      : carrier == 4 ? c4_strides[axis]
      : carrier == 5 ? c5_strides[axis]
      : carrier == 6 ? c6_strides[axis]
      : carrier == 7 ? c7_strides[axis]
      : carrier == 8 ? c8_strides[axis]
      : carrier == 9 ? c9_strides[axis]
      : carrier == 10 ? c10_strides[axis]
      : carrier == 11 ? c11_strides[axis]
      : carrier == 12 ? c12_strides[axis]
      : carrier == 13 ? c13_strides[axis]
      : carrier == 14 ? c14_strides[axis]
      : int64_t(0);
  if (thread_index_in_threadgroup == 0) {
    out[at] = int(pair >> (at % 2 * 32));
  }
}
