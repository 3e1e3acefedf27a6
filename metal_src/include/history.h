// Fetch a row's stored tokens for the sweep, 16 at a time.
#pragma once

#include "chunks.h"
#include "placement.h"

namespace kv {

typedef Chunks<Keys, 4> KeyChunks;
typedef Chunks<Values, 8> ValueChunks;

// The tokens that every query of the call sees, numbered from 0: the kept ones, then those
// after a gap of `n_old`. This threadgroup's share ends before `end`.
struct History {
  const device uint8_t* storage;
  Sequence sequence;
  int n_old;
  int end;
};

// Tokens past the end repeat the last one, at zero weight. A stale slot is never loaded,
// since zero times the NaN it might hold is NaN.
METAL_FUNC const device uint8_t* record_of(const thread History& history, int token) {
  const int clamped = min(token, history.end - 1);
  const int position = clamped < history.sequence.keep ? clamped : clamped + history.n_old;
  return history.storage + locate(history.sequence, position) * KV_RECORD;
}

// This lane's share of 16 tokens.
struct Block {
  KeyChunks keys[2];
  ValueChunks values[4];
  uint key_scales[2];
  uint value_scales[2];
};

// A simdgroup's way through the history, which takes every KV_SIMDGROUPS-th block. Records are
// found a block ahead, so that a load never waits for the page table.
struct Cursor {
  CONSTANT_INT STRIDE = 16 * KV_SIMDGROUPS;
  int first;
  Block block;
  const device uint8_t* next_keys[2];
  const device uint8_t* next_values[4];
};

METAL_FUNC void find_next(thread Cursor& cursor, const thread History& history, int lane) {
  const int first = cursor.first + Cursor::STRIDE;
  UNROLL
  for (int i = 0; i < 2; i++) {
    cursor.next_keys[i] = record_of(history, first + 8 * i + tile_row(lane));
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    cursor.next_values[i] = record_of(history, first + i / 2 * 8 + 2 * tile_quad(lane) + i % 2);
  }
}

METAL_FUNC void advance(thread Cursor& cursor, const thread History& history, int lane) {
  cursor.first += Cursor::STRIDE;
  if (cursor.first >= history.end) {
    return;
  }
  UNROLL
  for (int i = 0; i < 2; i++) {
    load_chunks(cursor.block.keys[i], cursor.next_keys[i], tile_quad(lane));
    cursor.block.key_scales[i] = load_scale<Keys>(cursor.next_keys[i]);
    cursor.block.value_scales[i] = load_scale<Values>(cursor.next_keys[i]);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    load_chunks(cursor.block.values[i], cursor.next_values[i], tile_row(lane));
  }
  find_next(cursor, history, lane);
}

METAL_FUNC void seek(thread Cursor& cursor, const thread History& history, int first, int lane) {
  cursor.first = first - Cursor::STRIDE;
  if (first < history.end) {
    find_next(cursor, history, lane);
  }
  advance(cursor, history, lane);
}

} // namespace kv
