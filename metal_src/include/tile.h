// The tile multiply that attention is built on, for Metal. cuda/tile.h stands in for it on CUDA.
//
// An 8 x 8 tile is spread over a simdgroup: a lane holds columns 2 * tile_quad and
// 2 * tile_quad + 1 of row tile_row. E is the precision that the operands need at least.
#pragma once

#include "base.h"

namespace kv {

// Apple does not document this layout. MLX's matrix kernels rely on the same one.
METAL_FUNC int tile_row(int lane) {
  return ((lane >> 1) & 3) | ((lane >> 2) & 4);
}

METAL_FUNC int tile_quad(int lane) {
  return (lane & 1) | ((lane >> 2) & 2);
}

// The lane that differs from this one in the given bit of tile_row is lane ^ row_bit(bit).
METAL_FUNC ushort row_bit(int bit) {
  return ushort(bit == 2 ? 16 : 2 << bit);
}

template <typename E>
struct Pair {
  float first;
  float second;
};

template <typename E>
METAL_FUNC Pair<E> pair_of_floats(float first, float second) {
  return {first, second};
}

template <typename E>
METAL_FUNC Pair<E> pair_of_word(uint word) {
  return {
      static_cast<float>(as_type<E>(ushort(word))),
      static_cast<float>(as_type<E>(ushort(word >> 16)))};
}

// A word made of half `which` (0 or 1) of each of two words.
METAL_FUNC uint halves(uint first, uint second, int which) {
  return ((first >> (16 * which)) & 0xffffu) | (second >> (16 * which) << 16);
}

// The right operand of multiply(), from this lane's two elements of a tile.
template <typename E>
METAL_FUNC Pair<E> right_operand(float first, float second) {
  return {first, second};
}

// What right_operand() loses to rounding.
template <typename E>
struct Residue {
  CONSTANT_INT NEEDED = 0;
};

template <typename E>
METAL_FUNC float residue(float) {
  return 0.0f;
}

// What the codes in the two halves of a word stand for: low + code * step, divided by SHRINK.
template <typename E>
struct Levels {
  CONSTANT_INT SHRINK = 1;
  Pair<E> low;
  Pair<E> step;
};

// Each half of `groups` is a byte of low / 16 + 128, then a byte of step.
template <typename E>
METAL_FUNC Levels<E> levels_of(uint groups) {
  return {
      {float(groups & 255u) * 16.0f - 2048.0f, float((groups >> 16) & 255u) * 16.0f - 2048.0f},
      {float((groups >> 8) & 255u), float(groups >> 24)}};
}

// Code `which` of each half of `word`.
template <int BITS, typename E>
METAL_FUNC Pair<E> pair_of_codes(Levels<E> levels, uint word, int which) {
  const uint codes = word >> (BITS * which);
  const uint mask = (1u << BITS) - 1u;
  return {
      fma(float(codes & mask), levels.step.first, levels.low.first),
      fma(float((codes >> 16) & mask), levels.step.second, levels.low.second)};
}

// c (16 x 8) += a (16 x 16) * b (16 x 8), in tiles:   c[0..1]     a[0] a[2]     b[0]
//                                                      c[2..3]     a[1] a[3]     b[1]
template <typename E>
METAL_FUNC void multiply(thread float* c, const thread Pair<E>* a, const thread Pair<E>* b, int) {
  UNROLL
  for (int m = 0; m < 2; m++) {
    UNROLL
    for (int k = 0; k < 2; k++) {
      simdgroup_matrix<float, 8, 8> left, right, before, after;
      reinterpret_cast<thread float2&>(left.thread_elements()) =
          float2(a[2 * k + m].first, a[2 * k + m].second);
      reinterpret_cast<thread float2&>(right.thread_elements()) = float2(b[k].first, b[k].second);
      reinterpret_cast<thread float2&>(before.thread_elements()) = float2(c[2 * m], c[2 * m + 1]);
      simdgroup_multiply_accumulate(after, left, right, before);
      const float2 sum = reinterpret_cast<thread float2&>(after.thread_elements());
      c[2 * m] = sum.x;
      c[2 * m + 1] = sum.y;
    }
  }
}

} // namespace kv
