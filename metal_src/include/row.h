// One key, value or query spread over a simdgroup: lane l holds elements l, l + 32, and so on.
#pragma once

#include "base.h"

namespace kv {

template <int DIM>
struct Row {
  CONSTANT_INT SIZE = (DIM + 31) / 32;
  float at[SIZE];
};

// Whether the row reaches this lane's element `i`.
template <int DIM>
METAL_FUNC bool holds(int lane, int i) {
  return 32 * i + 32 <= DIM || lane + 32 * i < DIM;
}

// The scale of a quantized row is stored as a bfloat16.
METAL_FUNC float scale_of(uint bits) {
  return as_type<float>(bits << 16);
}

// Elements past the end read as zero.
template <int DIM, typename Input>
METAL_FUNC Row<DIM> read_row(Input input, int64_t stride, int lane) {
  Row<DIM> row;
  input += lane * stride; // Stepping one pointer keeps a compiler from holding an offset for each i.
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++, input += 32 * stride) {
    row.at[i] = holds<DIM>(lane, i) ? static_cast<float>(*input) : 0.0f;
  }
  return row;
}

template <int DIM, typename T>
METAL_FUNC void write_row(device T* output, Row<DIM> row, float factor, int lane) {
  output += lane;
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    if (holds<DIM>(lane, i)) {
      output[32 * i] = static_cast<T>(row.at[i] * factor);
    }
  }
}

} // namespace kv
