// Fetch a row's stored tokens for the sweep, a few loads ahead of their use.
//
// A team of KV_TEAM simdgroups takes a block of tokens at a time, in parts of 16. Each member
// loads the keys of one part, then its slice of the summed side of every part. So a block is
// SCORE_STEPS and then SUM_STEPS loads, and only those in flight take registers.
#pragma once

#include "placement.h"
#include "queries.h"

namespace kv {

CONSTANT_INT TEAMS = KV_SIMDGROUPS / KV_TEAM;
CONSTANT_INT STRIDE = 16 * KV_SIMDGROUPS;

struct Seat {
  int lane;
  int member;
  int team;
};

typedef Chunk<Summed, KV_CHUNK> SumChunk;
CONSTANT_INT SUM_ROUNDS = (Summed::DIM + 8 * KV_CHUNK * KV_TEAM - 1) / (8 * KV_CHUNK * KV_TEAM);
CONSTANT_INT SUM_STEPS = KV_TEAM * SUM_ROUNDS;
CONSTANT_INT KEY_ROUNDS = Scored<Keys>::ROUNDS;
#if KV_LATENT
CONSTANT_INT SCORE_STEPS = KEY_ROUNDS + Scored<Values>::ROUNDS;
#else
CONSTANT_INT SCORE_STEPS = KEY_ROUNDS;
#endif

// How many steps of each kind fit in KV_AHEAD registers.
template <int REGISTERS, int STEPS>
struct Ahead {
  CONSTANT_INT FIT = KV_AHEAD / REGISTERS;
  CONSTANT_INT COUNT = FIT < 1 ? 1 : FIT > STEPS ? STEPS : FIT;
};
CONSTANT_INT SCORES_AHEAD = Ahead<2 * Scored<Keys>::Load::REGISTERS, SCORE_STEPS>::COUNT;
CONSTANT_INT SUMS_AHEAD = Ahead<4 * SumChunk::REGISTERS, SUM_STEPS>::COUNT;

// The tokens that every query of the call sees, numbered from 0: the kept ones, then those
// after a gap of `n_old`. This threadgroup's share ends before `end`.
struct History {
  const device uint8_t* records;
  Sequence sequence;
  int n_old;
  int end;
};

// Where a block's tokens lie. Each lane looks up a few, and shuffles hand them round.
// A member calls its own tokens part 0, and those of member m part `member ^ m`.
struct Block {
  uint records[(KV_TEAM + 1) / 2];
};

// Tokens past the end repeat the last one, at zero weight. A stale slot is never loaded,
// since zero times the NaN it might hold is NaN.
METAL_FUNC Block find_block(const thread History& history, int first, Seat seat) {
  Block block;
  UNROLL
  for (int i = 0; i < (KV_TEAM + 1) / 2; i++) {
    const int owner = seat.member ^ ((2 * i + seat.lane / 16) % KV_TEAM);
    const int token = min(first + 16 * (KV_TEAM * seat.team + owner) + seat.lane % 16, history.end - 1);
    const int position = token < history.sequence.keep ? token : token + history.n_old;
    block.records[i] = record_at(history.sequence, position);
  }
  return block;
}

METAL_FUNC const device uint8_t*
record_of(const thread History& history, const thread Block& block, int part, int token) {
  const uint record = simd_shuffle(block.records[part / 2], ushort(part % 2 * 16 + token));
  return history.records + uint64_t(record) * KV_RECORD;
}

struct Cursor {
  int first; // the threadgroup's first token in this turn
  Block block;
  const device uint8_t* scored_records[2];
  const device uint8_t* summed_records[4];
  uint key_scales[2];
  uint value_scales[2];
  Scored<Keys>::Load keys[KEY_ROUNDS][2];
#if KV_LATENT
  Scored<Values>::Load values[Scored<Values>::ROUNDS][2];
#endif
  SumChunk summed[SUM_STEPS][4];
};

METAL_FUNC void fetch_scored(
    thread Cursor& cursor,
    const thread History& history,
    const thread Block& block,
    int step,
    int lane) {
  UNROLL
  for (int i = 0; i < 2; i++) {
    if (step == 0) {
      cursor.scored_records[i] = record_of(history, block, 0, 8 * i + tile_row(lane));
      cursor.key_scales[i] = load_scale<Keys>(cursor.scored_records[i]);
      cursor.value_scales[i] = load_scale<Values>(cursor.scored_records[i]);
    }
    if (step < KEY_ROUNDS) {
      cursor.keys[step][i] = load_chunk<Scored<Keys>::Load, 4 * KEY_ROUNDS>(
          cursor.scored_records[i], tile_quad(lane), 4 * step);
    }
#if KV_LATENT
    if (step >= KEY_ROUNDS) {
      cursor.values[step - KEY_ROUNDS][i] = load_chunk<Scored<Values>::Load, 4 * Scored<Values>::ROUNDS>(
          cursor.scored_records[i], tile_quad(lane), 4 * (step - KEY_ROUNDS));
    }
#endif
  }
}

// The first of this lane's chunks of the summed side. Its others follow at steps of 8.
METAL_FUNC int first_chunk(Seat seat) {
  return 8 * SUM_ROUNDS * seat.member + tile_row(seat.lane);
}

METAL_FUNC void fetch_summed(thread Cursor& cursor, const thread History& history, int step, Seat seat) {
  UNROLL
  for (int i = 0; i < 4; i++) {
    if (step % SUM_ROUNDS == 0) {
      const int token = i / 2 * 8 + 2 * tile_quad(seat.lane) + i % 2;
      cursor.summed_records[i] = record_of(history, cursor.block, step / SUM_ROUNDS, token);
    }
    cursor.summed[step][i] = load_chunk<SumChunk, 8 * SUM_STEPS>(
        cursor.summed_records[i], first_chunk(seat), step % SUM_ROUNDS * 8);
  }
}

// Start the loads that are due at a step of scoring. The last steps start those of the sums.
METAL_FUNC void
ahead_of_scores(thread Cursor& cursor, const thread History& history, int step, Seat seat) {
  const int beyond = step + SCORES_AHEAD - SCORE_STEPS;
  if (beyond < 0) {
    fetch_scored(cursor, history, cursor.block, step + SCORES_AHEAD, seat.lane);
  }
  UNROLL
  for (int i = 0; i < SUMS_AHEAD; i++) {
    if (i * SCORES_AHEAD / SUMS_AHEAD == beyond) {
      fetch_summed(cursor, history, i, seat);
    }
  }
}

// The same at a step of summing, whose last steps start on the next block.
METAL_FUNC void ahead_of_sums(
    thread Cursor& cursor,
    const thread History& history,
    const thread Block& next,
    int step,
    Seat seat) {
  const int beyond = step + SUMS_AHEAD - SUM_STEPS;
  if (beyond < 0) {
    fetch_summed(cursor, history, step + SUMS_AHEAD, seat);
  }
  UNROLL
  for (int i = 0; i < SCORES_AHEAD; i++) {
    if (i * SUMS_AHEAD / SCORES_AHEAD == beyond) {
      fetch_scored(cursor, history, next, i, seat.lane);
    }
  }
}

METAL_FUNC void seek(thread Cursor& cursor, const thread History& history, int first, Seat seat) {
  cursor.first = first;
  if (first < history.end) {
    cursor.block = find_block(history, first, seat);
    UNROLL
    for (int step = 0; step < SCORES_AHEAD; step++) {
      fetch_scored(cursor, history, cursor.block, step, seat.lane);
    }
  }
}

} // namespace kv
