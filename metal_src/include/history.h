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

struct ThreadCoord {
  int lane;
  int simdgroup;
  int member;
  int team;
};

METAL_FUNC ThreadCoord coord_of(uint index) {
  return {int(index % 32), int(index / 32), int(index / 32 % KV_TEAM), int(index / 32 / KV_TEAM)};
}

// The same coordinates, but a compiler cannot tell. So it works out what follows from it where that is
// used, instead of holding some twenty offsets in registers all through the loop.
METAL_FUNC ThreadCoord afresh(ThreadCoord coord) {
#if KV_TIGHT
  return coord_of(simd_shuffle_xor(uint(32 * coord.simdgroup + coord.lane), ushort(0)) % (32 * KV_SIMDGROUPS));
#else
  return coord;
#endif
}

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

// A small block is asked for all at once, so that a turn waits for memory only once.
CONSTANT_INT AT_ONCE = KV_TEAM == 1 && SUM_STEPS == 1 &&
    2 * Scored<Keys>::Load::REGISTERS * SCORE_STEPS + 4 * SumChunk::REGISTERS <= KV_AHEAD;

// The tokens that every column of the threadgroup sees, numbered from 0: the kept ones, then those
// after a gap. This threadgroup's split ends before `end`.
struct History {
  const device uint8_t* records;
  Sequence sequence; // with the gap added to its phase
  int end;
  // The record of each token of this turn and the next, as [2][STRIDE]. Row r of a part's two
  // tiles holds its tokens 2 r and 2 r + 1, so the records that a lane needs lie side by side.
  threadgroup uint4* places;
#if KV_BLOCK
  // The tokens are instead those on one query's list, whose entries are blocks.
  const device int* list;
  int position; // of that query
#endif
};

// Marks the place of a token that is ignored. No record's number has this bit.
#define IGNORED 0x80000000u

METAL_FUNC const device uint8_t* record_in(const thread History& history, uint place) {
#if KV_BLOCK
  place &= ~IGNORED;
#endif
  return history.records + uint64_t(place) * KV_RECORD;
}

// Tokens past the end repeat the last one, at zero weight. A stale slot is never loaded,
// since zero times the NaN it might hold is NaN.
METAL_FUNC uint look_up(const thread History& history, int first, ThreadCoord coord) {
  const int token = min(first + 16 * coord.simdgroup + coord.lane % 16, history.end - 1);
#if KV_BLOCK
  // Likewise, what the query may not see reads the query's own token.
  const uint entry = history.list[uint(token) / KV_BLOCK];
  const uint listed = entry * KV_BLOCK + uint(token) % KV_BLOCK;
  const bool seen = entry <= uint(history.position) / KV_BLOCK && listed <= uint(history.position);
  return record_at(history.sequence, seen ? int(listed) : history.position) | (seen ? 0u : IGNORED);
#else
  return record_at(history.sequence, token);
#endif
}

METAL_FUNC int other_side(int side) {
  return side ^ (STRIDE / 4);
}

METAL_FUNC void post_place(const thread History& history, int side, uint record, ThreadCoord coord) {
  if (coord.lane < 16) {
    reinterpret_cast<threadgroup uint*>(history.places + side)[16 * coord.simdgroup + coord.lane] = record;
  }
}

struct Cursor {
  int first; // the threadgroup's first token in this turn
  int side;  // where this turn's places begin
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

METAL_FUNC void
fetch_scored(thread Cursor& cursor, const thread History& history, int side, int step, ThreadCoord coord) {
  const int lane = coord.lane;
  if (step == 0) {
    const uint2 places =
        reinterpret_cast<const threadgroup uint2*>(history.places + side)[8 * coord.simdgroup + tile_row(lane)];
    cursor.scored_records[0] = record_in(history, places.x);
    cursor.scored_records[1] = record_in(history, places.y);
  }
  UNROLL
  for (int i = 0; i < 2; i++) {
    if (step == 0) {
      cursor.key_scales[i] = load_scale<Keys>(cursor.scored_records[i]);
      cursor.value_scales[i] = load_scale<Values>(cursor.scored_records[i]);
    }
    if (step < KEY_ROUNDS) {
      cursor.keys[step][i] = load_chunk<Scored<Keys>::Load, 4>(
          cursor.scored_records[i], tile_quad(lane), 4 * step);
    }
#if KV_LATENT
    if (step >= KEY_ROUNDS) {
      cursor.values[step - KEY_ROUNDS][i] = load_chunk<Scored<Values>::Load, 4>(
          cursor.scored_records[i], tile_quad(lane), 4 * (step - KEY_ROUNDS));
    }
#endif
  }
}

// The first of this lane's chunks of the summed side. Its others follow at steps of 8.
METAL_FUNC int first_chunk(ThreadCoord coord) {
  return 8 * SUM_ROUNDS * coord.member + tile_row(coord.lane);
}

METAL_FUNC void
fetch_summed(thread Cursor& cursor, const thread History& history, int side, int step, ThreadCoord coord) {
  if (step % SUM_ROUNDS == 0) {
    const int part = KV_TEAM * coord.team + step / SUM_ROUNDS;
    const uint4 places = history.places[side + 4 * part + tile_quad(coord.lane)];
    cursor.summed_records[0] = record_in(history, places.x);
    cursor.summed_records[1] = record_in(history, places.z);
    cursor.summed_records[2] = record_in(history, places.y);
    cursor.summed_records[3] = record_in(history, places.w);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    cursor.summed[step][i] = load_chunk<SumChunk, 8 * (SUM_STEPS - SUM_ROUNDS + 1)>(
        cursor.summed_records[i], first_chunk(coord), step % SUM_ROUNDS * 8);
  }
}

// Start the loads that are due at a step of scoring. The last steps start those of the sums.
METAL_FUNC void
ahead_of_scores(thread Cursor& cursor, const thread History& history, int step, ThreadCoord coord) {
  const int beyond = step + SCORES_AHEAD - SCORE_STEPS;
  if (beyond < 0) {
    fetch_scored(cursor, history, cursor.side, step + SCORES_AHEAD, coord);
  }
  UNROLL
  for (int i = 0; i < SUMS_AHEAD; i++) {
    if (AT_ONCE == 0 && i * SCORES_AHEAD / SUMS_AHEAD == beyond) {
      fetch_summed(cursor, history, cursor.side, i, coord);
    }
  }
}

// The same at a step of summing, whose last steps start on the next block.
METAL_FUNC void
ahead_of_sums(thread Cursor& cursor, const thread History& history, int step, ThreadCoord coord) {
  const int beyond = step + SUMS_AHEAD - SUM_STEPS;
  if (beyond < 0) {
    fetch_summed(cursor, history, cursor.side, step + SUMS_AHEAD, coord);
  }
  UNROLL
  for (int i = 0; i < SCORES_AHEAD; i++) {
    if (i * SUMS_AHEAD / SCORES_AHEAD == beyond) {
      fetch_scored(cursor, history, other_side(cursor.side), i, coord);
    }
  }
  if constexpr (AT_ONCE != 0) {
    fetch_summed(cursor, history, other_side(cursor.side), 0, coord);
  }
}

METAL_FUNC void seek(thread Cursor& cursor, const thread History& history, int first, ThreadCoord coord) {
  cursor.first = first;
  cursor.side = 0;
  if (first < history.end) {
    post_place(history, 0, look_up(history, first, coord), coord);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (int step = 0; step < SCORES_AHEAD; step++) {
      fetch_scored(cursor, history, 0, step, coord);
    }
    if constexpr (AT_ONCE != 0) {
      fetch_summed(cursor, history, 0, 0, coord);
    }
  }
}

} // namespace kv
