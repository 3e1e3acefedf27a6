// Which slot holds which token. Mirrors kvcache/plan.py.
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
CONSTANT_INT STRIPS_PER_PAGE = 3;
CONSTANT_INT ROWS = 4;
CONSTANT_INT SCALE = 5;
CONSTANT_INT SOFTCAP = 6;
CONSTANT_INT SPLIT_TOKENS = 7;
CONSTANT_INT HEADER_FIELDS = 8;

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

// One head of one sequence. Storage is an array of strips, each `slots` records long.
struct Sequence {
  int keep;
  int phase;
  int slots;
  int strip;
#if KV_PAGED
  int strips_per_page;
  int lanes;
  const device int* pages;
#endif
};

// The index of the record that holds `position`.
METAL_FUNC int64_t locate(const thread Sequence& sequence, int position) {
#if KV_PAGED
  const uint slot = position < sequence.keep ? position : position + sequence.phase;
  const int page = sequence.pages[slot / KV_PAGE_TOKENS * sequence.lanes];
  const int64_t strip = page * sequence.strips_per_page + sequence.strip;
  return strip * KV_PAGE_TOKENS + slot % KV_PAGE_TOKENS;
#else
  const int slot = ring_slot(position, sequence.keep, sequence.phase, sequence.slots);
  return int64_t(sequence.strip) * sequence.slots + slot;
#endif
}

#if KV_PAGED
// `table` is [rows, columns, lanes]. `lane` holds the layer's lane and its first strip in a page.
template <typename Shape>
METAL_FUNC Sequence open_sequence(
    const device int* plan,
    int row,
    int head,
    const device int* table,
    Shape shape,
    const device int* lane) {
  const device int* fields = plan_row(plan, row);
  const device int* pages = table + int64_t(fields[INDEX]) * shape[1] * shape[2] + lane[0];
  return {
      plan[KEEP], fields[PHASE], KV_PAGE_TOKENS, lane[1] + head,
      plan[STRIPS_PER_PAGE], shape[2], pages};
}
#else
template <typename Shape>
METAL_FUNC Sequence open_sequence(const device int* plan, int row, int head, Shape shape) {
  const device int* fields = plan_row(plan, row);
  return {plan[KEEP], fields[PHASE], shape[1], fields[INDEX] * plan[STRIPS_PER_PAGE] + head};
}
#endif

} // namespace kv
