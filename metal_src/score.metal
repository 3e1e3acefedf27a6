// Score a layer's index rows where they lie, and write each block's rank. See docs/architecture.md.
//
// A threadgroup takes one split of one row's blocks, and the heads of a few queries as its columns.
// A simdgroup takes 16 blocks at a turn, as the rows of a tile, and goes through their tokens.
//
// With KV_SUMMED, a query's columns are weighted and added up. Without, each has ranks of its own.
#include "queries.h"
#include "rule.h"

namespace kv {

CONSTANT_INT QUERIES = KV_COLUMNS / KV_PADDED_HEADS;
// A lane has this many results for each of its two blocks.
#if KV_SUMMED
CONSTANT_INT QUERY_TILES = (KV_PADDED_HEADS + 7) / 8;
CONSTANT_INT RESULTS = TILES / QUERY_TILES;
#else
CONSTANT_INT RESULTS = 2 * TILES;
#endif

// The first column that goes into one of this lane's results.
METAL_FUNC int column_of_result(int result, int lane) {
#if KV_SUMMED
  return 8 * QUERY_TILES * result + 2 * tile_quad(lane);
#else
  return result / 2 * 8 + 2 * tile_quad(lane) + result % 2;
#endif
}

// A lane loads its two index rows in steps: the rounds of one half, and then those of the other.
// It asks for each AHEAD steps before its use, across turns, so memory is busy during the products.
CONSTANT_INT HALF_STEPS = Scored<Keys>::ROUNDS;
CONSTANT_INT STEPS = 2 * HALF_STEPS;
CONSTANT_INT AHEAD = STEPS < 4 || (TILES > 2 && RESULTS > 1) ? 2 : 4; // as registers allow

struct Loads {
  Scored<Keys>::Load first[HALF_STEPS][2];
  Scored<Values>::Load second[HALF_STEPS][2];
};

METAL_FUNC void fetch(thread Loads& loads, const device uint8_t* records, uint2 places, int step, int lane) {
  UNROLL
  for (int i = 0; i < 2; i++) {
    const device uint8_t* record = records + uint64_t(i == 0 ? places.x : places.y) * KV_RECORD;
    const int round = step % HALF_STEPS;
    if (step < HALF_STEPS) {
      loads.first[round][i] = load_chunk<Scored<Keys>::Load, 4>(record, tile_quad(lane), 4 * round);
    } else {
      loads.second[round][i] = load_chunk<Scored<Values>::Load, 4>(record, tile_quad(lane), 4 * round);
    }
  }
}

// Goes through a lane's index rows, two blocks at a time. Past the end it repeats one that is held.
struct Walk {
  int number; // of the first block
  int slot;
  int first_slot;
  int block;
  int end;
  int last; // the newest position that is held
};

METAL_FUNC uint2 next_places(thread Walk& walk, const thread Sequence& sequence) {
  uint2 places;
  places.x = record_at(sequence, min(min(walk.number, walk.end - 1) * walk.block + walk.slot, walk.last));
  places.y = record_at(sequence, min(min(walk.number + 1, walk.end - 1) * walk.block + walk.slot, walk.last));
  const bool ends_block = walk.slot + 1 == walk.block;
  walk.number += ends_block ? 16 * KV_SIMDGROUPS : 0;
  walk.slot = ends_block ? walk.first_slot : walk.slot + 1;
  return places;
}

METAL_FUNC float
result_of(const thread float* products, const threadgroup float* weights, int result, int token, int lane) {
#if KV_SUMMED
  float sum = 0.0f;
  UNROLL
  for (int i = 0; i < 2 * QUERY_TILES; i++) {
    const int tile = QUERY_TILES * result + i / 2;
    const int column = 8 * tile + 2 * tile_quad(lane) + i % 2;
    // A padded head has no weight, but zero times an infinite product is NaN.
    const bool real = KV_HEADS == KV_PADDED_HEADS || column % KV_PADDED_HEADS < KV_HEADS;
    sum = fma(max(real ? products[4 * tile + 2 * token + i % 2] : 0.0f, 0.0f), weights[column], sum);
  }
  sum += simd_shuffle_xor(sum, quad_bit(0));
  if constexpr (KV_PADDED_HEADS > 4) {
    sum += simd_shuffle_xor(sum, quad_bit(1));
  }
  return sum;
#else
  return products[result / 2 * 4 + 2 * token + result % 2];
#endif
}

} // namespace kv

KERNEL_BODY {
  THREADGROUP_ARRAY uint4 staged[kv::QUERY_SPACE];
  THREADGROUP_ARRAY float staged_weights[8 * kv::TILES];
  THREADGROUP_ARRAY int local_from[kv::QUERIES];
  kv::stamp(next_ticket, thread_position_in_grid);
  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  const int row = kv::plan_row(plan, plan[kv::ROWS])[threadgroup_position_in_grid.y];
  const device int* fields = kv::plan_row(plan, row);
  const int split = int(threadgroup_position_in_grid.y) - fields[kv::FIRST_SPLIT];
  const int first_query = threadgroup_position_in_grid.x * kv::QUERIES;
  const int n_queries = min(int(kv::QUERIES), fields[kv::COUNT] - first_query);
  if (split >= fields[kv::SPLITS] || n_queries <= 0) {
    return;
  }
  const int start = fields[kv::START] + first_query;
  const int last = start + n_queries - 1;
  const int begin = split * plan[kv::SPLIT_TOKENS];
  const int end = min(begin + plan[kv::SPLIT_TOKENS], kv::n_blocks(rule, last));
  if (begin >= end) {
    return;
  }

#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, 0, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, 0, storage_shape);
#endif
  const device uint8_t* records = kv::readable(storage) + kv::first_record(sequence) * KV_RECORD;
  const int block = rule[kv::BLOCK];
  const int first_slot = rule[kv::GROUP] - 1;
  const int width = rule[kv::WIDTH];
  int number = begin + 16 * simdgroup + 2 * kv::tile_row(lane);
  kv::Walk walk = {number, first_slot, first_slot, block, end, last};
  // Places are looked up a turn before their loads. The first rows arrive while the queries are staged.
  uint2 places = kv::next_places(walk, sequence);
  uint2 later = kv::next_places(walk, sequence);
  kv::Loads loads;
  UNROLL
  for (int step = 0; step < kv::AHEAD; step++) {
    kv::fetch(loads, records, places, step, lane);
  }

  // Columns past the last query or head repeat it, and are given no weight or not written.
  UNROLL
  for (int i = 0; i < (KV_COLUMNS + KV_SIMDGROUPS - 1) / KV_SIMDGROUPS; i++) {
    const int c = simdgroup + i * KV_SIMDGROUPS;
    const int head = min(c % KV_PADDED_HEADS, KV_HEADS - 1);
    const int query = first_query + min(c / KV_PADDED_HEADS, n_queries - 1);
    if (c < KV_COLUMNS) {
      kv::stage(staged, queries + kv::row_offset(queries_strides, row, head, query), queries_strides[3], c, lane);
    }
  }
  const int own = 32 * simdgroup + lane;
#if KV_SUMMED
  if (own < 8 * kv::TILES) {
    const int head = own % KV_PADDED_HEADS;
    const int query = first_query + min(own / KV_PADDED_HEADS, n_queries - 1);
    staged_weights[own] = head < KV_HEADS ? weights[kv::row_offset(weights_strides, row, head, query)] : 0.0f;
  }
#endif
  if (own < n_queries) {
    local_from[own] = kv::n_blocks(rule, start + own) - rule[kv::LOCAL];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int first = begin + 16 * simdgroup; first < end; first += 16 * KV_SIMDGROUPS) {
    float best[kv::RESULTS][2];
    NO_UNROLL
    for (int slot = first_slot; slot < block; slot++) {
      const uint2 looked_up = kv::next_places(walk, sequence);
      float products[4 * kv::TILES] = {}; // [tile][token][column]
      simdgroup_barrier(mem_flags::mem_threadgroup); // Keeps the queries out of registers.
      UNROLL
      for (int step = 0; step < kv::STEPS; step++) {
        const int round = step % kv::HALF_STEPS;
        if (step < kv::HALF_STEPS) {
          kv::score_round<kv::Keys>(products, loads.first[round], staged, round, lane);
        } else {
          kv::score_round<kv::Values>(products, loads.second[round], staged + kv::Scored<kv::Keys>::SPACE, round, lane);
        }
        const int due = step + kv::AHEAD;
        kv::fetch(loads, records, due < kv::STEPS ? places : later, due % kv::STEPS, lane);
      }
      places = later;
      later = looked_up;
      UNROLL
      for (int i = 0; i < 2 * kv::RESULTS; i++) {
        const float score = kv::result_of(products, staged_weights, i / 2, i % 2, lane);
        const int position = start + kv::column_of_result(i / 2, lane) / KV_PADDED_HEADS;
        // A query that does not see a block's first row never reads its rank.
        const bool seen = min(number + i % 2, end) * block + slot <= position;
        best[i / 2][i % 2] = slot == first_slot ? score : seen ? max(best[i / 2][i % 2], score) : best[i / 2][i % 2];
      }
    }
    UNROLL
    for (int i = 0; i < 2 * kv::RESULTS; i++) {
      const int column = kv::column_of_result(i / 2, lane);
      const int query = column / KV_PADDED_HEADS;
#if KV_SUMMED
      const bool writes = column % KV_PADDED_HEADS == 0;
      const int64_t list = row;
#else
      const bool writes = true;
      const int64_t list = int64_t(row) * KV_HEADS + column % KV_HEADS;
#endif
      if (writes && query < n_queries && number + i % 2 < end) {
        ranks[(list * queries_shape[2] + first_query + query) * width + number + i % 2] =
            number + i % 2 >= local_from[query] ? LOCAL_RANK : kv::rank_of(best[i / 2][i % 2]);
      }
    }
    number += 16 * KV_SIMDGROUPS;
  }
}
