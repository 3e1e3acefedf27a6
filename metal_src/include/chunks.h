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
  CONSTANT_INT HALF = (16 + BITS - 1) / BITS; // elements in half a word, or 1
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

// A row's scale, as bfloat16 bits. Turning them into a float here would wait for the load.
template <typename S>
METAL_FUNC uint load_scale(const device uint8_t* record) {
  return S::BITS == 0 ? 0x3f80u : uint(*reinterpret_cast<const device ushort*>(record + S::SCALES));
}

// The factor that a side's decoded elements lack, beside the scale of their row.
template <typename S>
METAL_FUNC float shrinkage() {
  return S::BITS == 0 ? 1.0f : float(Levels<Operand<S>>::SHRINK);
}

// Element `which` of each half of `word`, and in `groups` the group of each.
template <typename S>
METAL_FUNC Pair<Operand<S>> pair_from(uint word, uint groups, int which) {
  if constexpr (S::BITS == 0) {
    return pair_of_word<Operand<S>>(word);
  } else {
    const uint all = S::BITS == 8 ? 0x01780178u : groups; // 8 bits have a low of -128, a step of 1.
    return pair_of_codes<S::BITS>(levels_of<Operand<S>>(all), word, which);
  }
}

// Pair `i` of a chunk: its elements first_of_pair(i) and, HALF further on, that one's partner.
template <typename S, int LANES>
METAL_FUNC Pair<Operand<S>> along_row(const thread Chunks<S, LANES>& chunks, int round, int i) {
  typedef Chunks<S, LANES> C;
  const thread uint* words = chunks.words[round];
  if constexpr (C::BITS == 32) {
    return pair_of_floats<Operand<S>>(as_type<float>(words[2 * i]), as_type<float>(words[2 * i + 1]));
  } else {
    const uint group = chunks.groups[round];
    return pair_from<S>(words[i / C::HALF], halves(group, group, 0), i % C::HALF);
  }
}

template <typename C>
METAL_FUNC int first_of_pair(int i) {
  return i / C::HALF * 2 * C::HALF + i % C::HALF;
}

// Element `e` of each of two rows.
template <typename S, int LANES>
METAL_FUNC Pair<Operand<S>> across_rows(const thread Chunks<S, LANES>* rows, int round, int e) {
  typedef Chunks<S, LANES> C;
  const uint first = rows[0].words[round][e * C::BITS / 32];
  const uint second = rows[1].words[round][e * C::BITS / 32];
  if constexpr (C::BITS == 32) {
    return pair_of_floats<Operand<S>>(as_type<float>(first), as_type<float>(second));
  } else {
    const uint groups = halves(rows[0].groups[round], rows[1].groups[round], 0);
    return pair_from<S>(halves(first, second, e / C::HALF % 2), groups, e % C::HALF);
  }
}

} // namespace kv
