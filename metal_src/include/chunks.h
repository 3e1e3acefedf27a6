// A few neighbouring elements of a stored row: one load, decoded into tile operands.
#pragma once

#include "format.h"
#include "tile.h"

namespace kv {

// Quantized sides enter the multiply as whole numbers. Their scales are applied to the scores
// and the weights, which need the range of bfloat16 even in a float16 cache.
template <typename S>
using Operand = typename Either<S::BITS != 0 && sizeof(Element) == 2, bfloat16_t, Element>::type;

// SIZE is a power of two up to 16, so a chunk lies within one group.
template <typename S, int SIZE_>
struct Chunk {
  typedef S Of;
  CONSTANT_INT SIZE = SIZE_;
  CONSTANT_INT BITS = S::BITS == 0 ? 8 * int(sizeof(Element)) : S::BITS;
  CONSTANT_INT BYTES = SIZE * BITS / 8;
  CONSTANT_INT WORDS = (BYTES + 3) / 4;
  CONSTANT_INT REGISTERS = WORDS + (S::BITS == 4);
  CONSTANT_INT HALF = (16 + BITS - 1) / BITS; // elements in half a word, or 1
  uint words[WORDS];
  uint group;
};

template <int BYTES, int ALIGN>
METAL_FUNC void load_words(thread uint* words, const device uint8_t* source) {
  static_assert(ALIGN >= 8, "records of fused layers are aligned to 8 bytes");
  if constexpr (BYTES == 16 && ALIGN == 16) {
    const uint4 wide = *reinterpret_cast<const device uint4*>(source);
    words[0] = wide.x;
    words[1] = wide.y;
    words[2] = wide.z;
    words[3] = wide.w;
  } else if constexpr (BYTES >= 8) {
    UNROLL
    for (int i = 0; i < BYTES / 8; i++) {
      const uint2 wide = reinterpret_cast<const device uint2*>(source)[i];
      words[2 * i] = wide.x;
      words[2 * i + 1] = wide.y;
    }
  } else if constexpr (BYTES == 4) {
    words[0] = *reinterpret_cast<const device uint*>(source);
  } else {
    words[0] = BYTES == 2 ? uint(*reinterpret_cast<const device ushort*>(source)) : uint(*source);
  }
}

// Chunk `mine + step` of a row, where `step` is a constant and `mine` is below MOST. Chunks past
// the row's end repeat its last one: they meet zeros in the queries, and their sums are dropped.
template <typename C, int MOST>
METAL_FUNC C load_chunk(const device uint8_t* record, uint mine, int step) {
  typedef typename C::Of S;
  constexpr int count = S::DIM / C::SIZE;
  const int index = MOST + step <= count ? int(mine) : min(int(mine), count - 1 - step);
  C chunk = {};
  load_words<C::BYTES, S::ALIGN>(chunk.words, record + index * C::BYTES + (S::DATA + step * C::BYTES));
  if constexpr (S::BITS == 4) {
    const device ushort* groups = reinterpret_cast<const device ushort*>(record + S::SCALES + 2);
    chunk.group = (groups + step * C::SIZE / S::GROUP)[uint(index * C::SIZE + step * C::SIZE % S::GROUP) / S::GROUP];
  }
  return chunk;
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

// Element `which` of each half of `word`, and the group of each.
template <typename S>
METAL_FUNC Pair<Operand<S>> pair_from(uint word, uint first, uint second, int which) {
  if constexpr (S::BITS == 0) {
    return pair_of_word<Operand<S>>(word);
  } else {
    const uint whole = 0x0178u; // 8 bits have a low of -128, and a step of 1.
    return pair_of_codes<S::BITS>(
        levels_of<Operand<S>>(S::BITS == 8 ? whole : first, S::BITS == 8 ? whole : second), word, which);
  }
}

// Pair `i` of a chunk: an element in the lower half of a word, and the one HALF further on.
template <typename C>
METAL_FUNC Pair<Operand<typename C::Of>> along_row(const thread C& chunk, int i) {
  typedef typename C::Of S;
  if constexpr (C::BITS == 32) {
    return pair_of_floats<float>(as_type<float>(chunk.words[2 * i]), as_type<float>(chunk.words[2 * i + 1]));
  } else {
    return pair_from<S>(chunk.words[i / C::HALF], chunk.group, chunk.group, i % C::HALF);
  }
}

// Element `e` of each of two rows.
template <typename C>
METAL_FUNC Pair<Operand<typename C::Of>> across_rows(const thread C* rows, int e) {
  typedef typename C::Of S;
  const uint first = rows[0].words[e * C::BITS / 32];
  const uint second = rows[1].words[e * C::BITS / 32];
  if constexpr (C::BITS == 32) {
    return pair_of_floats<float>(as_type<float>(first), as_type<float>(second));
  } else {
    return pair_from<S>(halves(first, second, e / C::HALF % 2), rows[0].group, rows[1].group, e % C::HALF);
  }
}

} // namespace kv
