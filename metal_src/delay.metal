// out = x, late. The self-test feeds a launch through this, so that any later launch that is
// not ordered after it gets there first.
#include "base.h"

KERNEL_BODY {
  uint noise = uint(rounds[0]);
  for (int i = 0; i < rounds[0]; i++) {
    noise = (noise ^ (noise >> 7)) * 2654435761u + 1u;
  }
  // rounds[1] is zero, which the compiler cannot know: the loop stays.
  const uint at = thread_position_in_grid.x;
  if (at < uint(x_shape[0])) {
    out[at] = x[at + noise * uint(rounds[1])];
  }
}
