// How one token's key and value are laid out in a record. Mirrors kvcache/spec/formats.py.
//
// One simdgroup handles one row, and all 32 lanes must call these functions together.
#pragma once

#include "base.h"
#if KV_QUANTIZED
#include "quantize.h"
#else
#include "row.h"
#endif

namespace kv {

typedef KV_ELEMENT Element;

// BITS is 0 for rows stored as they come. DATA and SCALES are byte offsets in the record.
template <int DIM_, int BITS_, int GROUP_, int DATA_, int SCALES_>
struct Side {
  CONSTANT_INT DIM = DIM_;
  CONSTANT_INT BITS = BITS_;
  CONSTANT_INT GROUP = GROUP_;
  CONSTANT_INT DATA = DATA_;
  CONSTANT_INT SCALES = SCALES_;
  // The widest load, in bytes, that is aligned at DATA in every record.
  CONSTANT_INT ALIGN = (DATA_ | KV_RECORD | 16) & -(DATA_ | KV_RECORD | 16);
};

typedef Side<KV_KEYS> Keys;
typedef Side<KV_VALUES> Values;

// Quantized rows are kept in a rotated basis. A dot product of two such rows is `gain` times
// too small, and a weighted sum of them is right once it is turned back.
template <typename S>
METAL_FUNC void to_stored_basis(thread Row<S::DIM>& row, int lane) {
#if KV_QUANTIZED
  if constexpr (S::BITS != 0) {
    rotate(row, lane);
  }
#endif
}

template <typename S>
METAL_FUNC void from_stored_basis(thread Row<S::DIM>& row, int lane) {
#if KV_QUANTIZED
  if constexpr (S::BITS != 0) {
    hadamard(row, lane);
  }
#endif
}

template <typename S>
METAL_FUNC float gain() {
  return S::BITS == 0 ? 1.0f : float(S::DIM & -S::DIM);
}

// The elements that a lane stores at a time. Attention has few registers to spare.
#if KV_COLUMNS
CONSTANT_INT MOST_HELD = 4;
#else
CONSTANT_INT MOST_HELD = 16;
#endif

template <typename S, typename Input>
METAL_FUNC void store_row(device uint8_t* record, Input input, int64_t stride, int lane) {
  if constexpr (S::BITS == 0) {
    // Element to element, never through float: NaN payloads survive.
    device Element* data = reinterpret_cast<device Element*>(record + S::DATA);
    constexpr int batch = Row<S::DIM>::SIZE < MOST_HELD ? Row<S::DIM>::SIZE : MOST_HELD;
    NO_UNROLL
    for (int first = lane; first < S::DIM; first += 32 * batch) {
      Element held[batch]; // Loads first: the compiler cannot know that they miss `data`.
      UNROLL
      for (int i = 0; i < batch; i++) {
        held[i] = input[min(first + 32 * i, S::DIM - 1) * stride];
      }
      UNROLL
      for (int i = 0; i < batch; i++) {
        if (first + 32 * i < S::DIM) {
          data[first + 32 * i] = held[i];
        }
      }
    }
  } else {
#if KV_QUANTIZED
    write_codes<S>(record, encode<S>(read_row<S::DIM>(input, stride, lane), lane), lane);
#endif
  }
}

// A stored row, in the stored basis.
template <typename S>
METAL_FUNC Row<S::DIM> load_row(const device uint8_t* record, int lane) {
  if constexpr (S::BITS == 0) {
    return read_row<S::DIM>(reinterpret_cast<const device Element*>(record + S::DATA), 1, lane);
  } else {
#if KV_QUANTIZED
    return decode<S>(read_codes<S>(record, lane));
#endif
  }
}

// What load_row would return after store_row, without touching storage.
template <typename S, typename Input>
METAL_FUNC Row<S::DIM> as_stored(Input input, int64_t stride, int lane) {
  if constexpr (S::BITS == 0) {
    return read_row<S::DIM>(input, stride, lane);
  } else {
#if KV_QUANTIZED
    return decode<S>(encode<S>(read_row<S::DIM>(input, stride, lane), lane));
#endif
  }
}

} // namespace kv
