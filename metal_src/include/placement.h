// Which slot holds which token. Mirrors kvcache/targets/plan.py.
//
// Positions here are local to one launch: the host closes the gap between the kept tokens and
// the oldest token in play, so they fit 32 bits however long the sequence has run.
#pragma once

#include "base.h"

namespace kv {

// A plan is this header, then ROW_FIELDS numbers for each row, then the row of each split.
CONSTANT_INT KEEP = 0;
CONSTANT_INT SPAN = 1;
CONSTANT_INT HEADS = 2;
CONSTANT_INT ROWS = 3;
CONSTANT_INT SCALE = 4;
CONSTANT_INT SOFTCAP = 5;
CONSTANT_INT SPLIT_TOKENS = 6;
CONSTANT_INT HEADER_FIELDS = 7;

CONSTANT_INT INDEX = 0;
CONSTANT_INT START = 1;
CONSTANT_INT COUNT = 2;
CONSTANT_INT PHASE = 3;
CONSTANT_INT SKIP_FROM = 4;
CONSTANT_INT SKIP_TO = 5;
CONSTANT_INT FIRST_SPLIT = 6;
CONSTANT_INT SPLITS = 7;
CONSTANT_INT ROW_FIELDS = 8;

METAL_FUNC const device int* plan_row(const device int* plan, int row) {
  return plan + HEADER_FIELDS + row * ROW_FIELDS;
}

// Linear storage is a ring that never comes round.
//
//   window 4, keep 1, no slack, after 7 tokens:   slot      0  1  2  3
//                                                 position  0  4  5  6
//                                                 local     0  1  2  3    phase 0
METAL_FUNC int ring_slot(int position, int keep, int phase, int slots) {
  const int slot = position + phase;
  return position < keep ? position : slot < slots ? slot : slot - (slots - keep);
}

// One head of one sequence. Contiguous storage is an array of strips, each `slots` records long.
// Paged storage is pieces of KV_PIECE_TOKENS tokens (1, 2, 4, 8 or 16), head after head.
struct Sequence {
  int keep;
  int phase;
  int strip;
#if KV_PAGED
  int members;
  const device int* pieces;
#else
  int slots;
#endif
};

// A sequence's records are counted from this one, so that 32 bits tell them apart.
METAL_FUNC int64_t first_record(const thread Sequence& sequence) {
#if KV_PAGED
  return sequence.strip * KV_PIECE_TOKENS;
#else
  return int64_t(sequence.strip) * sequence.slots;
#endif
}

METAL_FUNC uint record_at(const thread Sequence& sequence, int position) {
#if KV_PAGED
  const uint slot = position < sequence.keep ? position : position + sequence.phase;
  return sequence.pieces[slot / KV_PIECE_TOKENS * sequence.members] + slot % KV_PIECE_TOKENS;
#else
  return ring_slot(position, sequence.keep, sequence.phase, sequence.slots);
#endif
}

// The index in storage of the record that holds `position`.
METAL_FUNC int64_t locate(const thread Sequence& sequence, int position) {
  return first_record(sequence) + record_at(sequence, position);
}

#if KV_PAGED
// `table` is [rows, pieces, members], and holds each piece's first record.
template <typename Shape>
METAL_FUNC Sequence open_sequence(
    const device int* plan,
    int row,
    int head,
    const device int* table,
    Shape shape,
    const device int* member) {
  const device int* fields = plan_row(plan, row);
  const device int* pieces = table + int64_t(fields[INDEX]) * shape[1] * shape[2] + member[0];
  return {plan[KEEP], fields[PHASE], head, shape[2], pieces};
}
#else
template <typename Shape>
METAL_FUNC Sequence open_sequence(const device int* plan, int row, int head, Shape shape) {
  const device int* fields = plan_row(plan, row);
  return {plan[KEEP], fields[PHASE], fields[INDEX] * plan[HEADS] + head, shape[1]};
}
#endif

} // namespace kv
