// A stored row shared among a few lanes in wide loads, and decoded into tile operands.
#pragma once

#include "format.h"
#include "tile.h"

namespace kv {

// Chunk c of a row goes to lane c % LANES in round c / LANES. Chunks past the end are zero.
template <typename S, int LANES>
struct Chunks {
  CONSTANT_INT BITS = S::BITS == 0 ? 8 * int(sizeof(Element)) : S::BITS;
  CONSTANT_INT SIZE = S::BITS == 0 ? 128 / BITS : LANES == 4 || S::DIM % 128 == 0 ? 16 : 8;
  CONSTANT_INT WORDS = SIZE * BITS / 32;
  CONSTANT_INT ROUNDS = (S::DIM + SIZE * LANES - 1) / (SIZE * LANES);
  uint words[ROUNDS][WORDS];
  uint groups[ROUNDS];
};

// Quantized sides enter the multiply as whole numbers. Their scales are applied to the scores
// and the weights, which need the range of bfloat16 even in a float16 cache.
template <bool WIDE_RANGE>
struct OperandType {
  typedef Element type;
};

template <>
struct OperandType<true> {
  typedef bfloat16_t type;
};

template <typename S>
using Operand = typename OperandType<S::BITS != 0 && sizeof(Element) == 2>::type;

template <int WORDS, int ALIGN>
METAL_FUNC void load_words(thread uint* words, const device uint8_t* source) {
  if constexpr (WORDS == 4 && ALIGN == 16) {
    const uint4 wide = *reinterpret_cast<const device uint4*>(source);
    words[0] = wide.x;
    words[1] = wide.y;
    words[2] = wide.z;
    words[3] = wide.w;
  } else if constexpr (WORDS >= 2) {
    static_assert(ALIGN >= 8, "records of fused layers are aligned to 8 bytes");
    UNROLL
    for (int i = 0; i < WORDS / 2; i++) {
      const uint2 wide = reinterpret_cast<const device uint2*>(source)[i];
      words[2 * i] = wide.x;
      words[2 * i + 1] = wide.y;
    }
  } else {
    words[0] = *reinterpret_cast<const device uint*>(source);
  }
}

template <typename S, int LANES>
METAL_FUNC void load_chunks(thread Chunks<S, LANES>& chunks, const device uint8_t* record, int part) {
  typedef Chunks<S, LANES> C;
  UNROLL
  for (int round = 0; round < C::ROUNDS; round++) {
    const int chunk = round * LANES + part;
    chunks.groups[round] = 0;
    UNROLL
    for (int i = 0; i < C::WORDS; i++) {
      chunks.words[round][i] = 0;
    }
    if (S::DIM % (C::SIZE * LANES) == 0 || chunk * C::SIZE < S::DIM) {
      load_words<C::WORDS, S::ALIGN>(chunks.words[round], record + S::DATA + chunk * C::WORDS * 4);
      if constexpr (S::BITS == 4) {
        const device ushort* scales = reinterpret_cast<const device ushort*>(record + S::SCALES);
        chunks.groups[round] = scales[1 + chunk * C::SIZE / S::GROUP];
      }
    }
  }
}

template <typename S>
METAL_FUNC float load_scale(const device uint8_t* record) {
  if constexpr (S::BITS == 0) {
    return 1.0f;
  } else {
    return as_type<float>(uint(*reinterpret_cast<const device ushort*>(record + S::SCALES)) << 16);
  }
}

// Element `e` of a chunk, short of the row's scale.
template <typename S, int LANES>
METAL_FUNC float element(const thread Chunks<S, LANES>& chunks, int round, int e) {
  if constexpr (S::BITS == 0) {
    return as_type<float>(chunks.words[round][e]);
  } else if constexpr (S::BITS == 8) {
    return biased_byte(chunks.words[round][e / 4], e % 4) - 32896.0f;
  } else {
    // 16 * low + code * step, with the bias of all three bytes folded into one exact constant.
    const uint codes = (chunks.words[round][e / 8] >> (e % 2 * 4)) & 0x0f0f0f0fu;
    const float step = biased_byte(chunks.groups[round], 1) - 32768.0f;
    const float low = 16.0f * (biased_byte(chunks.groups[round], 0) - 32896.0f);
    return fma(biased_byte(codes, e % 8 / 2), step, low - 32768.0f * step);
  }
}

// Elements 2 * i and 2 * i + 1 of one row.
template <typename S, int LANES>
METAL_FUNC Pair<Operand<S>> along_row(const thread Chunks<S, LANES>& chunks, int round, int i) {
  if constexpr (Chunks<S, LANES>::BITS == 16) {
    return pair_of_word<Operand<S>>(chunks.words[round][i]);
  } else {
    return pair_of_floats<Operand<S>>(
        element(chunks, round, 2 * i), element(chunks, round, 2 * i + 1));
  }
}

// Element `e` of each of two rows.
template <typename S, int LANES>
METAL_FUNC Pair<Operand<S>> across_rows(const thread Chunks<S, LANES>* rows, int round, int e) {
  if constexpr (Chunks<S, LANES>::BITS == 16) {
    return pair_of_halves<Operand<S>>(
        rows[0].words[round][e / 2], rows[1].words[round][e / 2], e % 2);
  } else {
    return pair_of_floats<Operand<S>>(element(rows[0], round, e), element(rows[1], round, e));
  }
}

} // namespace kv
