// A threadgroup's queries, kept in its memory as the right operands of the scores' multiplies.
//
// A side of a record is scored in rounds. In each, the four lanes of a tile's row take a chunk
// each. The order of elements inside a product is free, so queries are laid out to match, in
// pieces of 16 bytes:  [round][piece of the round][4 slots for each column]
#pragma once

#include "chunks.h"
#include "scoring.h"

namespace kv {

CONSTANT_INT TILES = (KV_COLUMNS + 7) / 8;
CONSTANT_INT SLOTS = 4 * KV_COLUMNS;

template <typename S>
struct Scored {
  typedef Chunk<S, S::BITS == 0 ? 16 / int(sizeof(Element)) : 16> Load;
  // Rotated queries lose a little in 16 bits, and take an instruction each to widen.
  typedef typename Either<S::BITS != 0 && KV_WIDE_QUERIES, float, Operand<S>>::type Staged;
  CONSTANT_INT ROUNDS = (S::DIM + 4 * Load::SIZE - 1) / (4 * Load::SIZE);
  CONSTANT_INT PAIRS = 8 / int(sizeof(Staged)); // in a piece
  CONSTANT_INT PIECES = Load::SIZE / 2 / PAIRS; // in a round
  CONSTANT_INT SPACE = ROUNDS * PIECES * SLOTS;
};

#if KV_LATENT
CONSTANT_INT QUERY_SPACE = Scored<Keys>::SPACE + Scored<Values>::SPACE;
#else
CONSTANT_INT QUERY_SPACE = Scored<Keys>::SPACE;
#endif

template <typename S>
METAL_FUNC void stage_side(threadgroup uint4* queries, Row<S::DIM> row, int column, int lane) {
  typedef Scored<S> Q;
  typedef typename Q::Staged Staged;
  constexpr uint size = Q::Load::SIZE;
  constexpr uint reach = Q::Load::HALF;
  constexpr uint padded = Q::ROUNDS * 4 * size;
  UNROLL
  for (int i = 0; i < int(padded + 31) / 32; i++) {
    const uint d = lane + 32 * (i % 2); // The pattern repeats after 64 elements.
    const uint pair = d % size / (2 * reach) * reach + d % reach; // as along_row() counts them
    const uint k = d / size % 4 * 2 + d / reach % 2;
    const uint piece = d / (4 * size) * Q::PIECES + pair / Q::PAIRS;
    const uint place = operand_place(k, column);
    if (holds<padded>(lane, i)) {
      threadgroup uint4* later = queries + i / 2 * (16 / size) * Q::PIECES * SLOTS;
      threadgroup Staged* slot = reinterpret_cast<threadgroup Staged*>(later + piece * SLOTS + place / 2);
      slot[pair % Q::PAIRS * 2 + place % 2] =
          static_cast<Staged>(i < Row<S::DIM>::SIZE ? row.at[i % Row<S::DIM>::SIZE] : 0.0f);
    }
  }
}

METAL_FUNC void
stage(threadgroup uint4* queries, const device Element* query, int64_t stride, int column, int lane) {
  stage_side<Keys>(queries, read_query<Keys, 0>(query, stride, lane), column, lane);
#if KV_LATENT
  stage_side<Values>(queries + Scored<Keys>::SPACE, read_query<Values, 1>(query, stride, lane), column, lane);
#endif
}

// Add one round of 16 tokens to `products`, which is [tile][token][column].
template <typename S>
METAL_FUNC void score_round(
    thread float* products,
    const thread typename Scored<S>::Load* rows,
    const threadgroup uint4* queries,
    int round,
    int lane) {
  typedef Scored<S> Q;
  typedef Operand<S> E;
  UNROLL
  for (int piece = 0; piece < Q::PIECES; piece++) {
    Pair<E> left[2 * Q::PAIRS];
    UNROLL
    for (int i = 0; i < 2 * Q::PAIRS; i++) {
      left[i] = along_row(rows[i % 2], piece * Q::PAIRS + i / 2);
    }
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
      const int slot = 32 * tile + operand_slot(lane);
      const uint4 words = queries[(round * Q::PIECES + piece) * SLOTS +
                                  (32 * tile + 32 <= SLOTS ? slot : min(slot, SLOTS - 1))];
      if constexpr (Q::PAIRS == 2) {
        const Pair<E> right[2] = {
            pair_of_floats<E>(as_type<float>(words.x), as_type<float>(words.y)),
            pair_of_floats<E>(as_type<float>(words.z), as_type<float>(words.w))};
        multiply(products + 4 * tile, left, right, lane);
      } else {
        const Pair<E> right[4] = {
            pair_of_word<E>(words.x), pair_of_word<E>(words.y),
            pair_of_word<E>(words.z), pair_of_word<E>(words.w)};
        multiply(products + 4 * tile, left, right, lane);
        multiply(products + 4 * tile, left + 4, right + 2, lane);
      }
    }
  }
}

} // namespace kv
