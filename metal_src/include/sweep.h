// Attention's inner loop. A team's members divide a block's tokens to score them, share the
// weights through threadgroup memory, and divide the value's elements to sum them.
//
//   scores  [tokens x columns]  =  keys [tokens x dim]    *  queries [dim x columns]
//   sums    [dim x columns]    +=  values [dim x tokens]  *  weights [tokens x columns]
//
// Both products leave a lane the same two columns of each tile of 8, so the softmax never moves
// between lanes. A team of one shares nothing, and waits for nobody.
#pragma once

#include "history.h"

namespace kv {

typedef Weights<Operand<Summed>, KV_PRECISE> TileWeights;

// In pieces of 16 bytes. Mirrors kvcache/targets/tiling.py.
CONSTANT_INT WEIGHT_SPACE = KV_TEAM == 1 ? 0 : KV_SIMDGROUPS * TILES * 2 * int(sizeof(TileWeights));
#if KV_DIRECT
static_assert(TEAMS == 1, "the output has room for one team's sums");
CONSTANT_INT RESULT_SPACE = 0;
#else
CONSTANT_INT RESULT_SPACE = TEAMS * KV_COLUMNS * (Summed::DIM + 2) / 4;
#endif
CONSTANT_INT SWEEP_SPACE = QUERY_SPACE + WEIGHT_SPACE;
CONSTANT_INT WORKSPACE = SWEEP_SPACE > RESULT_SPACE ? SWEEP_SPACE : RESULT_SPACE;

struct Sweep {
  float sums[TILES][SUM_ROUNDS][KV_CHUNK * 2]; // [element][column]
  float top[TILES * 2];                        // the same in all of a team
  float total[TILES * 2];                      // of this lane's tokens only
};

// For a team of one, this only keeps the compiler from moving the queries into registers.
METAL_FUNC void team_barrier() {
  if constexpr (KV_TEAM == 1) {
    simdgroup_barrier(mem_flags::mem_threadgroup);
  } else {
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// Where a member posts a number for this lane's column `c`, in [team][column][member].
METAL_FUNC int post_of(Seat seat, int c, int member) {
  return ((seat.team * TILES + c / 2) * 8 + 2 * tile_quad(seat.lane) + c % 2) * KV_TEAM + member;
}

// The scores of this member's 16 tokens, as [tile][token][column].
METAL_FUNC void score_part(
    thread float* scores,
    const thread History& history,
    thread Cursor& cursor,
    Scoring scoring,
    const threadgroup uint4* queries,
    Seat seat) {
  UNROLL
  for (int i = 0; i < TILES * 4; i++) {
    scores[i] = 0.0f;
  }
  UNROLL
  for (int round = 0; round < KEY_ROUNDS; round++) {
    ahead_of_scores(cursor, history, round, seat);
    score_round<Keys>(scores, cursor.keys[round], queries, round, seat.lane);
  }
#if KV_LATENT
  float more[TILES * 4] = {};
  thread float* rest = Keys::BITS == 0 && Values::BITS == 0 ? scores : more;
  UNROLL
  for (int round = 0; round < Scored<Values>::ROUNDS; round++) {
    ahead_of_scores(cursor, history, KEY_ROUNDS + round, seat);
    score_round<Values>(rest, cursor.values[round], queries + Scored<Keys>::SPACE, round, seat.lane);
  }
#endif
  UNROLL
  for (int i = 0; i < TILES * 4; i++) {
    const int token = i / 2 % 2;
    scores[i] *= scoring.scale * gain<Keys>() * shrinkage<Keys>() * scale_of(cursor.key_scales[token]);
#if KV_LATENT
    scores[i] += more[i] *
        (scoring.scale * gain<Values>() * shrinkage<Values>() * scale_of(cursor.value_scales[token]));
#endif
    scores[i] = capped(scoring, scores[i]);
  }
}

// Raise each column's top to the team's largest score, and rescale what was summed before.
METAL_FUNC void
raise_tops(thread Sweep& sweep, const thread float* scores, threadgroup float* tops, Seat seat) {
  float raised[TILES * 2];
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    raised[c] = max(sweep.top[c], max(scores[c / 2 * 4 + c % 2], scores[c / 2 * 4 + c % 2 + 2]));
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      raised[c] = max(raised[c], simd_shuffle_xor(raised[c], row_bit(bit)));
    }
    if (KV_TEAM > 1 && tile_row(seat.lane) == 0) {
      tops[post_of(seat, c, seat.member)] = raised[c];
    }
  }
  team_barrier();
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    float top = KV_TEAM > 1 ? tops[post_of(seat, c, 0)] : raised[c];
    UNROLL
    for (int member = 1; member < KV_TEAM; member++) {
      top = max(top, tops[post_of(seat, c, member)]);
    }
    const float fade = fast::exp2(sweep.top[c] - top);
    sweep.top[c] = top;
    sweep.total[c] *= fade;
    UNROLL
    for (int e = 0; e < SUM_ROUNDS * KV_CHUNK; e++) {
      sweep.sums[c / 2][e / KV_CHUNK][e % KV_CHUNK * 2 + c % 2] *= fade;
    }
  }
}

// Only the first `n_real` of the member's tokens count.
METAL_FUNC TileWeights weigh(
    thread Sweep& sweep,
    const thread float* scores,
    const thread Cursor& cursor,
    int tile,
    int n_real,
    int lane) {
  float weights[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    const int c = 2 * tile + i % 2;
    const bool real = i / 2 * 8 + tile_row(lane) < n_real;
    const float weight = real ? fast::exp2(scores[4 * tile + i] - sweep.top[c]) : 0.0f;
    sweep.total[c] += weight;
#if KV_LATENT
    weights[i] = weight * scale_of(cursor.key_scales[i / 2]);
#else
    weights[i] = weight * scale_of(cursor.value_scales[i / 2]);
#endif
  }
  return weights_of<Operand<Summed>, KV_PRECISE>(weights);
}

METAL_FUNC void sum_round(
    thread Sweep& sweep,
    const thread SumChunk* rows,
    const thread TileWeights* weights,
    int round,
    int lane) {
  UNROLL
  for (int e = 0; e < KV_CHUNK; e += 2) {
    const Pair<Operand<Summed>> left[4] = {
        across_rows(rows, e), across_rows(rows, e + 1),
        across_rows(rows + 2, e), across_rows(rows + 2, e + 1)};
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
      add_weighted(sweep.sums[tile][round] + 2 * e, left, weights[tile], lane);
    }
  }
}

// Tops and weights each lie between the two barriers, so neither needs a second buffer.
METAL_FUNC void run_sweep(
    thread Sweep& sweep,
    const thread History& history,
    thread Cursor& cursor,
    Scoring scoring,
    threadgroup uint4* workspace,
    threadgroup float* tops,
    Seat seat) {
  sweep = {};
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    sweep.top[c] = NO_SCORE;
  }
  const int simdgroup = KV_TEAM * seat.team + seat.member;
  threadgroup TileWeights* posted =
      reinterpret_cast<threadgroup TileWeights*>(workspace + QUERY_SPACE) + seat.lane;

  // Teams that meet at barriers must all take the last turn, with or without tokens.
  while (cursor.first + (KV_TEAM == 1 ? 16 * simdgroup : 0) < history.end) {
    const Block next = find_block(history, cursor.first + STRIDE, seat);
    float scores[TILES * 4];
    score_part(scores, history, cursor, scoring, workspace, seat);
    raise_tops(sweep, scores, tops, seat);

    TileWeights weights[TILES];
    const int n_real = history.end - cursor.first - 16 * simdgroup;
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
      weights[tile] = weigh(sweep, scores, cursor, tile, n_real, seat.lane);
      if constexpr (KV_TEAM > 1) {
        posted[(simdgroup * TILES + tile) * 32].words = weights[tile].words;
      }
    }
    if constexpr (KV_TEAM > 1) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    UNROLL
    for (int step = 0; step < SUM_STEPS; step++) {
      ahead_of_sums(cursor, history, next, step, seat);
      UNROLL
      for (int tile = 0; tile < TILES; tile++) {
        if (step >= SUM_ROUNDS && step % SUM_ROUNDS == 0) {
          weights[tile].words = posted[((simdgroup ^ (step / SUM_ROUNDS)) * TILES + tile) * 32].words;
        }
      }
      sum_round(sweep, cursor.summed[step], weights, step % SUM_ROUNDS, seat.lane);
    }
    cursor.block = next;
    cursor.first += STRIDE;
  }
}

// Write each team's partial softmaxes to `results`, which is [teams][KV_COLUMNS][dim + 2].
template <typename Pointer>
METAL_FUNC void
end_sweep(thread Sweep& sweep, Pointer results, int n_columns, threadgroup float* totals, Seat seat) {
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      sweep.total[c] += simd_shuffle_xor(sweep.total[c], row_bit(bit));
    }
    if (tile_row(seat.lane) == 0) {
      totals[post_of(seat, c, seat.member)] = sweep.total[c];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // After this, results may replace the queries.
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    const int column = c / 2 * 8 + 2 * tile_quad(seat.lane) + c % 2;
    if (column < n_columns) {
      const Pointer partial = results + (seat.team * KV_COLUMNS + column) * (Summed::DIM + 2);
      UNROLL
      for (int e = 0; e < SUM_ROUNDS * KV_CHUNK; e++) {
        const int d = (first_chunk(seat) + e / KV_CHUNK * 8) * KV_CHUNK + e % KV_CHUNK;
        if (8 * KV_CHUNK * SUM_STEPS == Summed::DIM || d < Summed::DIM) {
          partial[d] = sweep.sums[c / 2][e / KV_CHUNK][e % KV_CHUNK * 2 + c % 2] * shrinkage<Summed>();
        }
      }
      if (seat.member == 0 && tile_row(seat.lane) == 0) {
        float total = 0.0f;
        for (int member = 0; member < KV_TEAM; member++) {
          total += totals[post_of(seat, c, member)];
        }
        partial[Summed::DIM] = sweep.top[c];
        partial[Summed::DIM + 1] = total;
      }
    }
  }
}

} // namespace kv
