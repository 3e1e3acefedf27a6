// How index rows become a list. Mirrors kvcache/targets/choosing.py.
#pragma once

#include "base.h"

namespace kv {

CONSTANT_INT WANTED = 0; // entries on a list
CONSTANT_INT BLOCK = 1;  // tokens for each entry
CONSTANT_INT GROUP = 2;  // tokens for each index row, which lies in the place of their last
CONSTANT_INT LOCAL = 3;  // the newest blocks, which always win
CONSTANT_INT WIDTH = 4;  // of a query's ranks
CONSTANT_INT SEGMENT = 5;
CONSTANT_INT ROUND = 6;
CONSTANT_INT KEPT = 7; // the width of the ranks that a round leaves

// Those that have an index row, for the query at `position`.
METAL_FUNC int n_blocks(const device int* rule, int position) {
  return ((position + 1) / rule[GROUP] * rule[GROUP] + rule[BLOCK] - 1) / rule[BLOCK];
}

// A rank is a score as an integer of the same order. 0 is left for no block, and the highest for a local one.
#define LOCAL_RANK 0xffffffffu

METAL_FUNC uint rank_of(float score) {
  const uint bits = as_type<uint>(score);
  return min(max(bits < 0x80000000u ? bits | 0x80000000u : ~bits, 1u), LOCAL_RANK - 1u);
}

} // namespace kv
