// Attention's inner loop: one simdgroup takes 16 stored tokens at a time against 8 queries.
//
//   scores  [tokens x queries]  =  keys [tokens x dim]    *  queries [dim x queries]
//   sums    [dim x queries]    +=  values [dim x tokens]  *  weights [tokens x queries]
//
// Both products leave a lane the same two queries, so the softmax never moves between lanes.
// The order of `dim` inside a product is free, which lets each lane load whole chunks.
#pragma once

#include "history.h"
#include "softmax.h"

namespace kv {

struct Scoring {
  float scale;
  float softcap; // 0 for none
};

METAL_FUNC float score(Scoring scoring, float product) {
  if (scoring.softcap > 0.0f) {
    return precise::tanh(product * scoring.scale / scoring.softcap) * scoring.softcap * LOG2_E;
  }
  return product * (scoring.scale * LOG2_E);
}

struct Sweep {
  Pair<Operand<Keys>> queries[KeyChunks::ROUNDS][KeyChunks::SIZE / 2];
  float sums[ValueChunks::ROUNDS][ValueChunks::SIZE * 2]; // [element][query]
  float top[2];
  float total[2];
};

// `queries` is [8][Keys::DIM].
METAL_FUNC void begin_sweep(thread Sweep& sweep, const threadgroup float* queries, int lane) {
  const threadgroup float* mine = queries + 2 * tile_quad(lane) * Keys::DIM;
  UNROLL
  for (int round = 0; round < KeyChunks::ROUNDS; round++) {
    UNROLL
    for (int i = 0; i < KeyChunks::SIZE / 2; i++) {
      const int chunk = round * 4 + tile_row(lane) / 2;
      const int d = chunk * KeyChunks::SIZE + first_of_pair<KeyChunks>(i) +
          tile_row(lane) % 2 * KeyChunks::HALF;
      sweep.queries[round][i] = right_operand<Operand<Keys>>(
          d < Keys::DIM ? mine[d] : 0.0f, d < Keys::DIM ? mine[Keys::DIM + d] : 0.0f);
    }
  }
  UNROLL
  for (int round = 0; round < ValueChunks::ROUNDS; round++) {
    UNROLL
    for (int i = 0; i < ValueChunks::SIZE * 2; i++) {
      sweep.sums[round][i] = 0.0f;
    }
  }
  UNROLL
  for (int q = 0; q < 2; q++) {
    sweep.top[q] = NO_SCORE;
    sweep.total[q] = 0.0f;
  }
}

// Only the first `n_real` tokens of the block count.
METAL_FUNC void
absorb(thread Sweep& sweep, const thread Block& block, int n_real, Scoring scoring, int lane) {
  float scores[4] = {0.0f, 0.0f, 0.0f, 0.0f}; // [token][query]
  UNROLL
  for (int round = 0; round < KeyChunks::ROUNDS; round++) {
    UNROLL
    for (int i = 0; i < KeyChunks::SIZE / 2; i += 2) {
      const Pair<Operand<Keys>> keys[4] = {
          along_row(block.keys[0], round, i), along_row(block.keys[1], round, i),
          along_row(block.keys[0], round, i + 1), along_row(block.keys[1], round, i + 1)};
      multiply(scores, keys, sweep.queries[round] + i, lane);
    }
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    scores[i] = score(scoring, scores[i] * shrinkage<Keys>() * scale_of(block.key_scales[i / 2]));
  }

  float fade[2];
  float weights[4];
  UNROLL
  for (int q = 0; q < 2; q++) {
    float top = max(sweep.top[q], max(scores[q], scores[2 + q]));
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      top = max(top, simd_shuffle_xor(top, row_bit(bit)));
    }
    fade[q] = fast::exp2(sweep.top[q] - top);
    sweep.top[q] = top;
    sweep.total[q] *= fade[q];
    UNROLL
    for (int i = 0; i < 2; i++) {
      const bool real = 8 * i + tile_row(lane) < n_real;
      const float weight = real ? fast::exp2(scores[2 * i + q] - top) : 0.0f;
      sweep.total[q] += weight;
      weights[2 * i + q] = weight * scale_of(block.value_scales[i]);
    }
  }

  typedef Operand<Values> V;
  const Pair<V> coarse[2] = {
      right_operand<V>(weights[0], weights[1]), right_operand<V>(weights[2], weights[3])};
  // Weights rounded to 16 bits would add as much error as the output's own rounding, so what
  // they lose goes through a second multiply. Beside quantization it is not worth one.
  constexpr bool refine = Residue<V>::NEEDED && Values::BITS == 0;
  Pair<V> fine[2];
  if constexpr (refine) {
    fine[0] = right_operand<V>(residue<V>(weights[0]), residue<V>(weights[1]));
    fine[1] = right_operand<V>(residue<V>(weights[2]), residue<V>(weights[3]));
  }
  UNROLL
  for (int round = 0; round < ValueChunks::ROUNDS; round++) {
    UNROLL
    for (int e = 0; e < ValueChunks::SIZE; e += 2) {
      thread float* sums = sweep.sums[round] + 2 * e;
      UNROLL
      for (int i = 0; i < 4; i++) {
        sums[i] *= fade[i % 2];
      }
      const Pair<V> values[4] = {
          across_rows(block.values, round, e), across_rows(block.values, round, e + 1),
          across_rows(block.values + 2, round, e), across_rows(block.values + 2, round, e + 1)};
      multiply(sums, values, coarse, lane);
      if constexpr (refine) {
        multiply(sums, values, fine, lane);
      }
    }
  }
}

METAL_FUNC void run_sweep(
    thread Sweep& sweep,
    const thread History& history,
    thread Cursor& cursor,
    Scoring scoring,
    int lane) {
  while (cursor.first < history.end) {
    const int n_real = history.end - cursor.first;
    // A quantized block is small and slow to decode, so the next one is fetched meanwhile.
    // Two plain blocks would not fit the registers.
    if constexpr (Keys::BITS != 0 && Values::BITS != 0) {
      const Block block = cursor.block;
      advance(cursor, history, lane);
      absorb(sweep, block, n_real, scoring, lane);
    } else {
      absorb(sweep, cursor.block, n_real, scoring, lane);
      advance(cursor, history, lane);
    }
  }
}

// Add this simdgroup's result to `partials`, which is [8][Values::DIM + 2]. The tops there
// must already be those of the whole threadgroup, and simdgroups must take turns.
METAL_FUNC void
deposit(const thread Sweep& sweep, threadgroup float* partials, bool first, int lane) {
  UNROLL
  for (int q = 0; q < 2; q++) {
    threadgroup float* partial = partials + (2 * tile_quad(lane) + q) * (Values::DIM + 2);
    const float fade = fast::exp2(sweep.top[q] - partial[Values::DIM]);
    if (tile_row(lane) == 0) {
      partial[Values::DIM + 1] = (first ? 0.0f : partial[Values::DIM + 1]) + sweep.total[q] * fade;
    }
    UNROLL
    for (int round = 0; round < ValueChunks::ROUNDS; round++) {
      UNROLL
      for (int e = 0; e < ValueChunks::SIZE; e++) {
        const int d = (round * 8 + tile_row(lane)) * ValueChunks::SIZE + e;
        if (d < Values::DIM) {
          const float sum = sweep.sums[round][2 * e + q] * (fade * shrinkage<Values>());
          partial[d] = (first ? 0.0f : partial[d]) + sum;
        }
      }
    }
  }
}

// Merge the sweeps of all simdgroups into `partials`. `tops` is [KV_SIMDGROUPS][8].
METAL_FUNC void end_sweep(
    thread Sweep& sweep,
    threadgroup float* partials,
    threadgroup float* tops,
    int simdgroup,
    int lane) {
  UNROLL
  for (int q = 0; q < 2; q++) {
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      sweep.total[q] += simd_shuffle_xor(sweep.total[q], row_bit(bit));
    }
    if (tile_row(lane) == 0) {
      tops[8 * simdgroup + 2 * tile_quad(lane) + q] = sweep.top[q];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simdgroup == 0 && lane < 8) {
    float top = NO_SCORE;
    for (int other = 0; other < KV_SIMDGROUPS; other++) {
      top = max(top, tops[8 * other + lane]);
    }
    partials[lane * (Values::DIM + 2) + Values::DIM] = top;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int turn = 0; turn < KV_SIMDGROUPS; turn++) {
    if (turn == simdgroup) {
      deposit(sweep, partials, turn == 0, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

} // namespace kv
