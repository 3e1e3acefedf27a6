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

// The columns whose sums go through threadgroup memory together. Lists have no edges, which leaves
// registers for sums to wait in. So where all would not fit, theirs go a tile at a time.
#if KV_TILEWISE
CONSTANT_INT PASS = 8;
#else
CONSTANT_INT PASS = KV_COLUMNS;
#endif

// In pieces of 16 bytes. Mirrors kvcache/targets/tiling.py.
CONSTANT_INT WEIGHT_SPACE = KV_TEAM == 1 ? 0 : KV_SIMDGROUPS * TILES * 2 * int(sizeof(TileWeights));
#if KV_DIRECT
static_assert(TEAMS == 1, "the output has room for one team's sums");
CONSTANT_INT RESULT_SPACE = 0;
#else
CONSTANT_INT RESULT_SPACE = TEAMS * PASS * (Summed::DIM + 2) / 4;
#endif
CONSTANT_INT SWEEP_SPACE = QUERY_SPACE + WEIGHT_SPACE;
CONSTANT_INT WORKSPACE = SWEEP_SPACE > RESULT_SPACE ? SWEEP_SPACE : RESULT_SPACE;

CONSTANT_INT SCRATCH = KV_SIMDGROUPS * TILES * 8; // a number for each simdgroup and column

// Scores may pass their column's running maximum by this much, so that raising it is rare.
#define HEADROOM 3.0f

struct Sweep {
  float sums[TILES][SUM_ROUNDS][KV_CHUNK * 2]; // [element][column]
  float running_max[TILES * 2];                // the same in all of a team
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

// Where a member of this team posts a number for each of this lane's columns.
METAL_FUNC int post_of(ThreadCoord coord, int member) {
  return ((coord.team * KV_TEAM + member) * 4 + tile_quad(coord.lane)) * TILES * 2;
}

METAL_FUNC void post_columns(const thread float* numbers, threadgroup float* scratch, ThreadCoord coord) {
  if (tile_row(coord.lane) == 0) {
    UNROLL
    for (int c = 0; c < TILES * 2; c++) {
      scratch[post_of(coord, coord.member) + c] = numbers[c];
    }
  }
}

// The maxima are only needed between the two products, and wait out the rest in threadgroup memory.
METAL_FUNC void recall_maxima(thread Sweep& sweep, const threadgroup float* scratch, ThreadCoord coord) {
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    sweep.running_max[c] = scratch[SCRATCH + post_of(coord, coord.member) + c];
  }
}

// The scores of this member's 16 tokens, as [tile][token][column].
METAL_FUNC void score_part(
    thread float* scores,
    const thread History& history,
    thread Cursor& cursor,
    Scoring scoring,
    const threadgroup uint4* queries,
    ThreadCoord coord) {
  UNROLL
  for (int i = 0; i < TILES * 4; i++) {
    scores[i] = 0.0f;
  }
  UNROLL
  for (int round = 0; round < KEY_ROUNDS; round++) {
    ahead_of_scores(cursor, history, round, coord);
    score_round<Keys>(scores, cursor.keys[round], queries, round, coord.lane);
  }
#if KV_LATENT
  float more[TILES * 4] = {};
  thread float* rest = Keys::BITS == 0 && Values::BITS == 0 ? scores : more;
  UNROLL
  for (int round = 0; round < Scored<Values>::ROUNDS; round++) {
    ahead_of_scores(cursor, history, KEY_ROUNDS + round, coord);
    score_round<Values>(rest, cursor.values[round], queries + Scored<Keys>::SPACE, round, coord.lane);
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

// Of this lane's two tokens.
METAL_FUNC float larger_score(const thread float* scores, int c) {
  return max(scores[c / 2 * 4 + c % 2], scores[c / 2 * 4 + c % 2 + 2]);
}

// Whether any score of the threadgroup, or of a team of one, has left the headroom.
METAL_FUNC bool
outgrown(const thread Sweep& sweep, const thread float* scores, threadgroup uint* votes, ThreadCoord coord) {
  float excess = NO_SCORE;
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    excess = max(excess, larger_score(scores, c) - sweep.running_max[c]);
  }
  const bool mine = simd_any(excess > HEADROOM);
  if (KV_TEAM > 1 && coord.lane == 0) {
    votes[coord.simdgroup] = uint(mine);
  }
  team_barrier();
  return KV_TEAM == 1 ? mine : simd_any(votes[coord.lane % KV_SIMDGROUPS] != 0);
}

// Raise each running maximum to the team's largest score, and rescale what was summed before.
METAL_FUNC void
raise_maxima(thread Sweep& sweep, const thread float* scores, threadgroup float* scratch, ThreadCoord coord) {
  float raised[TILES * 2];
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    raised[c] = max(sweep.running_max[c], larger_score(scores, c));
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      raised[c] = max(raised[c], simd_shuffle_xor(raised[c], row_bit(bit)));
    }
  }
  if constexpr (KV_TEAM > 1) {
    post_columns(raised, scratch, coord);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    NO_UNROLL
    for (int member = 0; member < KV_TEAM; member++) {
      UNROLL
      for (int c = 0; c < TILES * 2; c++) {
        raised[c] = max(raised[c], scratch[post_of(coord, member) + c]);
      }
    }
  }
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    const float fade = fast::exp2(sweep.running_max[c] - raised[c]);
    sweep.running_max[c] = raised[c];
    sweep.total[c] *= fade;
    UNROLL
    for (int e = 0; e < SUM_ROUNDS * KV_CHUNK; e++) {
      sweep.sums[c / 2][e / KV_CHUNK][e % KV_CHUNK * 2 + c % 2] *= fade;
    }
  }
  post_columns(sweep.running_max, scratch + SCRATCH, coord);
}

// Only the first `n_real` of the member's tokens count.
METAL_FUNC void hide_repeats(thread float* scores, int n_real, int lane) {
  UNROLL
  for (int i = 0; i < TILES * 4; i++) {
    scores[i] = 2 * tile_row(lane) + i / 2 % 2 < n_real ? scores[i] : 1.1f * NO_SCORE;
  }
}

#if KV_BLOCK
METAL_FUNC void hide_ignored(thread float* scores, const threadgroup uint4* places, ThreadCoord coord) {
  const uint2 own = reinterpret_cast<const threadgroup uint2*>(places)[8 * coord.simdgroup + tile_row(coord.lane)];
  UNROLL
  for (int i = 0; i < TILES * 4; i++) {
    scores[i] = (i / 2 % 2 ? own.y : own.x) < IGNORED ? scores[i] : 1.1f * NO_SCORE;
  }
}
#endif

METAL_FUNC TileWeights
weigh(thread Sweep& sweep, const thread float* scores, const thread Cursor& cursor, int tile) {
  float weights[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    const int c = 2 * tile + i % 2;
    const float weight = fast::exp2(scores[4 * tile + i] - sweep.running_max[c]);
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

// A turn has two barriers. Votes are read between them and weights are written there, so neither
// needs a second buffer.
METAL_FUNC void run_sweep(
    thread Sweep& sweep,
    const thread History& history,
    thread Cursor& cursor,
    Scoring scoring,
    threadgroup uint4* workspace,
    threadgroup float* scratch,
    threadgroup uint* votes,
    ThreadCoord own) {
  sweep = {};
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    sweep.running_max[c] = NO_SCORE;
  }
  post_columns(sweep.running_max, scratch + SCRATCH, own);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  // Teams that meet at barriers must all take the last turn, with or without tokens.
  while (cursor.first + (KV_TEAM == 1 ? 16 * own.simdgroup : 0) < history.end) {
    ThreadCoord coord = afresh(own);
    const uint next = look_up(history, cursor.first + STRIDE, coord);
    float scores[TILES * 4];
    score_part(scores, history, cursor, scoring, workspace, coord);
    coord = afresh(own);
    if (history.end - cursor.first < STRIDE) {
      hide_repeats(scores, history.end - cursor.first - 16 * coord.simdgroup, coord.lane);
    }
#if KV_BLOCK
    hide_ignored(scores, history.places + cursor.side, coord);
#endif
    recall_maxima(sweep, scratch, coord);
    if (outgrown(sweep, scores, votes, coord)) {
      raise_maxima(sweep, scores, scratch, coord);
    }

    post_place(history, other_side(cursor.side), next, coord);
    threadgroup TileWeights* posted = reinterpret_cast<threadgroup TileWeights*>(workspace + QUERY_SPACE) +
        KV_TEAM * coord.team * TILES * 32 + coord.lane;
    TileWeights weights[TILES];
    UNROLL
    for (int tile = 0; tile < TILES; tile++) {
      weights[tile] = weigh(sweep, scores, cursor, tile);
      if constexpr (KV_TEAM > 1) {
        posted[(coord.member * TILES + tile) * 32].words = weights[tile].words;
      }
    }
    team_barrier();

    UNROLL
    for (int step = 0; step < SUM_STEPS; step++) {
      const SumChunk rows[4] = {
          cursor.summed[step][0], cursor.summed[step][1], cursor.summed[step][2], cursor.summed[step][3]};
      ahead_of_sums(cursor, history, step, coord);
      UNROLL
      for (int tile = 0; tile < TILES; tile++) {
        if (KV_TEAM > 1 && step % SUM_ROUNDS == 0) {
          weights[tile].words = posted[(step / SUM_ROUNDS * TILES + tile) * 32].words;
        }
      }
      sum_round(sweep, rows, weights, step % SUM_ROUNDS, coord.lane);
    }
    cursor.side = other_side(cursor.side);
    cursor.first += STRIDE;
  }
}

METAL_FUNC void post_totals(thread Sweep& sweep, threadgroup float* scratch, ThreadCoord coord) {
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    UNROLL
    for (int bit = 0; bit < 3; bit++) {
      sweep.total[c] += simd_shuffle_xor(sweep.total[c], row_bit(bit));
    }
  }
  post_columns(sweep.total, scratch, coord);
  threadgroup_barrier(mem_flags::mem_threadgroup); // After this, results may replace the queries.
}

// Write each team's partial softmaxes, from column `first` on, to `results`: [teams][PASS][dim + 2].
template <typename Pointer>
METAL_FUNC void end_sweep(
    thread Sweep& sweep, Pointer results, int first, int n_columns, threadgroup float* scratch, ThreadCoord coord) {
  recall_maxima(sweep, scratch, coord);
  UNROLL
  for (int c = 0; c < TILES * 2; c++) {
    const int column = c / 2 * 8 + 2 * tile_quad(coord.lane) + c % 2;
    if (c / 2 * 8 / PASS == first / PASS && column < n_columns) {
      const Pointer partial = results + (coord.team * PASS + column - first) * (Summed::DIM + 2);
      UNROLL
      for (int e = 0; e < SUM_ROUNDS * KV_CHUNK; e++) {
        const int d = (first_chunk(coord) + e / KV_CHUNK * 8) * KV_CHUNK + e % KV_CHUNK;
        if (8 * KV_CHUNK * SUM_STEPS == Summed::DIM || d < Summed::DIM) {
          partial[d] = sweep.sums[c / 2][e / KV_CHUNK][e % KV_CHUNK * 2 + c % 2] * shrinkage<Summed>();
        }
      }
      if (coord.member == 0 && tile_row(coord.lane) == 0) {
        float total = 0.0f;
        for (int member = 0; member < KV_TEAM; member++) {
          total += scratch[post_of(coord, member) + c];
        }
        partial[Summed::DIM] = sweep.running_max[c];
        partial[Summed::DIM + 1] = total;
      }
    }
  }
}

} // namespace kv
