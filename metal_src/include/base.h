// What every kernel needs. The KV_* macros come from the host, which defines them per variant.
#pragma once

#ifndef __CUDACC__
#define THREADGROUP_ARRAY threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#endif

#define CONSTANT_INT static constant constexpr const int

namespace kv {

template <bool FIRST, typename First, typename Second>
struct Either {
  typedef First type;
};

template <typename First, typename Second>
struct Either<false, First, Second> {
  typedef Second type;
};

// MLX hands every input over as const. Storage is written through one all the same, so that an
// append costs its own rows rather than a copy of the cache. MLX cannot see such a write. It is
// sound because every launch on storage, read or write, binds the ticket that the previous one
// produced, and because no launch reads a slot that it writes. See docs/architecture.md.
template <typename Word>
METAL_FUNC device uint8_t* writable(const device Word* storage) {
  return reinterpret_cast<device uint8_t*>(const_cast<device Word*>(storage));
}

template <typename Word>
METAL_FUNC const device uint8_t* readable(const device Word* storage) {
  return reinterpret_cast<const device uint8_t*>(storage);
}

// A ticket's contents mean nothing; only its place in the graph does.
METAL_FUNC void stamp(device uint* ticket, uint3 position) {
  if (position.x < 8 && position.y == 0 && position.z == 0) {
    ticket[position.x] = 0;
  }
}

// The offset of one token's row in a strided [batch, heads, tokens, dim] input.
template <typename Strides>
METAL_FUNC int64_t row_offset(Strides strides, int row, int head, int token) {
  return row * strides[0] + head * strides[1] + token * strides[2];
}

template <typename Shape>
METAL_FUNC int64_t element_count(const thread Shape& shape, int ndim) {
  int64_t count = 1;
  for (int axis = 0; axis < ndim; axis++) {
    count *= shape[axis];
  }
  return count;
}

} // namespace kv
