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

// The same for tile_quad.
METAL_FUNC ushort quad_bit(int bit) {
  return ushort(bit == 1 ? 8 : 1);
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

// Right operands wait in threadgroup memory as pairs, 32 for each 8 columns. This is the lane's.
METAL_FUNC int operand_slot(int lane) {
  return 8 * tile_quad(lane) + tile_row(lane);
}

// Twice the slot of row `k` and `column`, plus its place in that pair.
METAL_FUNC uint operand_place(uint k, uint column) {
  return column / 2 * 16 + 2 * k + column % 2;
}

// Shifts and conversions from integers are slow on an Apple GPU, but it reads a half as a float
// for free. So codes become halves by a mask and an OR: the half 0x6400 | x is 1,024 + x, and
// 0x5400 | 16 x is 64 + x. The offsets go into the lows. All of it is exact in a float.
METAL_FUNC Pair<half> offset_by_1024(uint codes) {
  return pair_of_word<half>(codes | 0x64006400u);
}

// What the codes in the two halves of a word stand for: low + code * step, divided by SHRINK.
template <typename E>
struct Levels {
  CONSTANT_INT SHRINK = 1;
  Pair<E> low;
  Pair<E> step;
};

METAL_FUNC float byte_plus_1024(uint byte) {
  return static_cast<float>(as_type<half>(ushort(byte | 0x6400u)));
}

// A group is a byte of low / 16 + 128, then a byte of step.
template <typename E>
METAL_FUNC Levels<E> levels_of(uint first, uint second) {
  return {
      {fma(byte_plus_1024(first & 255u), 16.0f, -18432.0f), fma(byte_plus_1024(second & 255u), 16.0f, -18432.0f)},
      {byte_plus_1024(first >> 8) - 1024.0f, byte_plus_1024(second >> 8) - 1024.0f}};
}

// Code `which` of each half of `word`.
template <int BITS, typename E>
METAL_FUNC Pair<E> pair_of_codes(Levels<E> levels, uint word, int which) {
  const uint bytes = BITS * which < 8 ? word : word >> 8;
  const bool high = BITS == 4 && which % 2;
  const Pair<half> codes = high ? pair_of_word<half>((bytes & 0x00f000f0u) | 0x54005400u)
                                : offset_by_1024(bytes & (0x00010001u * ((1u << BITS) - 1u)));
  const float offset = high ? -64.0f : -1024.0f;
  return {
      fma(codes.first, levels.step.first, fma(offset, levels.step.first, levels.low.first)),
      fma(codes.second, levels.step.second, fma(offset, levels.step.second, levels.low.second))};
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

// A lane's share of the weights of 16 tokens and 8 columns: floats, or E where those do not fit.
template <typename E, int PRECISE>
struct Weights {
  typename Either<PRECISE != 0, uint4, uint2>::type words;
};

template <typename E>
METAL_FUNC uint word_of(float first, float second) {
  return uint(as_type<ushort>(static_cast<E>(first))) | (uint(as_type<ushort>(static_cast<E>(second))) << 16);
}

template <typename E, int PRECISE>
METAL_FUNC Weights<E, PRECISE> weights_of(const thread float* four) {
  Weights<E, PRECISE> weights;
  if constexpr (PRECISE != 0) {
    weights.words.x = as_type<uint>(four[0]);
    weights.words.y = as_type<uint>(four[1]);
    weights.words.z = as_type<uint>(four[2]);
    weights.words.w = as_type<uint>(four[3]);
  } else {
    weights.words.x = word_of<E>(four[0], four[1]);
    weights.words.y = word_of<E>(four[2], four[3]);
  }
  return weights;
}

template <typename E, int PRECISE>
METAL_FUNC void
add_weighted(thread float* c, const thread Pair<E>* a, Weights<E, PRECISE> weights, int lane) {
  Pair<E> b[2];
  if constexpr (PRECISE != 0) {
    b[0] = {as_type<float>(weights.words.x), as_type<float>(weights.words.y)};
    b[1] = {as_type<float>(weights.words.z), as_type<float>(weights.words.w)};
  } else {
    b[0] = pair_of_word<E>(weights.words.x);
    b[1] = pair_of_word<E>(weights.words.y);
  }
  multiply(c, a, b, lane);
}

} // namespace kv
