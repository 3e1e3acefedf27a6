// A softmax-weighted sum that is built up piece by piece. Scores are in base 2.
#pragma once

#include "row.h"

// Below every real score. Finite, so that the difference of two is never NaN.
#define NO_SCORE (-3.0e38f)
#define LOG2_E 1.44269504089f

namespace kv {

template <int DIM>
struct Partial {
  float running_max; // near the largest score so far
  float total;       // the sum of the weights, 2^(score - running_max)
  Row<DIM> sum;
};

// A partial that adds nothing to the sum: an empty one, or a sink.
template <int DIM>
METAL_FUNC Partial<DIM> without_value(float running_max, float total) {
  Partial<DIM> partial;
  partial.running_max = running_max;
  partial.total = total;
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    partial.sum.at[i] = 0.0f;
  }
  return partial;
}

template <int DIM>
METAL_FUNC void combine(thread Partial<DIM>& into, Partial<DIM> other) {
  const float running_max = max(into.running_max, other.running_max);
  const float mine = fast::exp2(into.running_max - running_max);
  const float theirs = fast::exp2(other.running_max - running_max);
  into.running_max = running_max;
  into.total = into.total * mine + other.total * theirs;
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    into.sum.at[i] = into.sum.at[i] * mine + other.sum.at[i] * theirs;
  }
}

// In memory, a partial is its sum, then its maximum, then its total.
template <int DIM, typename Pointer>
METAL_FUNC Partial<DIM> read_partial(Pointer source, int lane) {
  return {source[DIM], source[DIM + 1], read_row<DIM>(source, 1, lane)};
}

template <int DIM, typename Pointer>
METAL_FUNC void write_partial(Pointer target, Partial<DIM> partial, int lane) {
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    if (holds<DIM>(lane, i)) {
      (target + lane)[32 * i] = partial.sum.at[i];
    }
  }
  if (lane == 0) {
    target[DIM] = partial.running_max;
    target[DIM + 1] = partial.total;
  }
}

// A padded query has seen nothing, and gives zeros.
METAL_FUNC float reciprocal(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}

} // namespace kv
