// Merge the partial softmaxes of a row's splits, in a fixed order. A threadgroup takes KV_SLICE
// elements of one query's output, so that a wide head costs threadgroups rather than registers.
//
// With KV_RECENT, the splits are those of a layer's codes, and the query's recent tokens join them
// here. With KV_STORES further threadgroups put the call's tokens in the ring, and with KV_ENCODES
// among the codes too. So such a layer takes no more launches than one that has only codes.
#include "placement.h"
#include "softmax.h"
#if KV_RECENT
#include "recent.h"
#endif

namespace kv {

// A simdgroup loads so many splits together, since waiting for them is all the cost. A launch may
// leave out the simdgroups that would get none.
CONSTANT_INT BATCH = KV_BATCH;

// Every KV_SIMDGROUPS-th batch of a row's splits. `partials` begins at this column's first.
METAL_FUNC void add_splits(
    thread Partial<KV_SLICE>& partial,
    const device float* partials,
    const device int* fields,
    int64_t n_columns,
    int slice,
    int simdgroup,
    int lane) {
  const int first = fields[FIRST_SPLIT];
  const int n_splits = fields[SPLITS];
  for (int split = BATCH * simdgroup; split < n_splits; split += BATCH * KV_SIMDGROUPS) {
    Partial<KV_SLICE> held[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int64_t item = first + min(split + i, n_splits - 1);
      const device float* source = partials + item * n_columns * (KV_DIM + 2);
      held[i] = {source[KV_DIM], source[KV_DIM + 1], read_row<KV_SLICE>(source + slice, 1, lane)};
    }
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (split + i < n_splits) {
        combine(partial, held[i]);
      }
    }
  }
}

} // namespace kv

KERNEL_BODY {
  THREADGROUP_ARRAY float merged[KV_SIMDGROUPS * (KV_SLICE + 2)];
  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  // Partials are [splits, KV heads, queries, group, dim + 2].
  const int n_heads = partials_shape[1];
  const int n_queries = partials_shape[2];
  const int group = partials_shape[3];
  const int n_columns = n_heads * n_queries * group;
  const int column = threadgroup_position_in_grid.x;
  const int row = threadgroup_position_in_grid.y;
  const int slice = threadgroup_position_in_grid.z * KV_SLICE;
#if KV_STORES
  // Past the columns, a simdgroup stores one side of one head's token.
  const int task = (column - n_columns) * KV_SIMDGROUPS + simdgroup;
  const int place = column < n_columns ? column / group : task / 2;
#else
  const int place = column / group;
#endif
  const int head = place / n_queries;
  const int query = place % n_queries;

#if KV_RECENT
  kv::stamp(next_ring_ticket, thread_position_in_grid);
  const int start = kv::plan_row(ring_plan, row)[kv::START];
  const bool is_real = query < kv::plan_row(ring_plan, row)[kv::COUNT] && head < n_heads;
  kv::Recent recent;
  recent.records = kv::readable(ring);
#if KV_PAGED
  recent.ring = kv::open_sequence(ring_plan, row, head, ring_pages, ring_pages_shape, ring_member);
#else
  recent.ring = kv::open_sequence(ring_plan, row, head, ring_shape);
#endif
#endif
#if KV_ENCODES
  kv::stamp(next_ticket, thread_position_in_grid);
#endif
#if KV_STORES
  recent.start = start;
  recent.inputs[0] = {keys + kv::row_offset(keys_strides, row, head, 0), keys_strides[3]};
  recent.inputs[1] = {values + kv::row_offset(values_strides, row, head, 0), values_strides[3]};
  recent.token_strides[0] = keys_strides[2];
  recent.token_strides[1] = values_strides[2];
  if (column >= n_columns) {
    if (!is_real || slice > 0) {
      return;
    }
    device uint8_t* exact = kv::writable(ring) + kv::locate_in_ring(recent.ring, start + query) * kv::RING_RECORD;
#if KV_ENCODES
#if KV_PAGED
    const kv::Sequence codes = kv::open_sequence(plan, row, head, table, table_shape, member);
#else
    const kv::Sequence codes = kv::open_sequence(plan, row, head, storage_shape);
#endif
    // The plan of the codes stands as far back as the ring reaches.
    const int position = kv::plan_row(plan, row)[kv::START] + ring_plan[kv::SPAN] + query;
    device uint8_t* record = kv::writable(storage) + kv::locate(codes, position) * KV_RECORD;
#endif
    if (task % 2 == 0) {
      const kv::Strided key = kv::recent_row<0>(recent, start + query);
      kv::store_row<kv::RingKeys>(exact, key.first, key.stride, lane);
#if KV_ENCODES
      kv::store_row<kv::Keys>(record, key.first, key.stride, lane);
#endif
    } else {
      const kv::Strided value = kv::recent_row<1>(recent, start + query);
      kv::store_row<kv::RingValues>(exact, value.first, value.stride, lane);
#if KV_ENCODES
      kv::store_row<kv::Values>(record, value.first, value.stride, lane);
#endif
    }
    return;
  }
#endif

  kv::Partial<KV_SLICE> partial = kv::without_value<KV_SLICE>(NO_SCORE, 0.0f);
  const int64_t offset = int64_t(column) * (KV_DIM + 2);
  kv::add_splits(partial, partials + offset, kv::plan_row(plan, row), n_columns, slice, simdgroup, lane);
#if KV_RECENT
  if (is_real) {
    const int64_t at = kv::row_offset(queries_strides, row, head * group + column % group, query);
    const kv::Strided own = {queries + at, queries_strides[3]};
    const int oldest = max(start + query + 1 - ring_plan[kv::SPAN], 0);
    kv::add_recent(partial, recent, own, kv::scoring_of(plan), start + query - simdgroup, oldest, slice, lane);
  }
  const int n_parts = KV_SIMDGROUPS;
#else
  const int n_parts = (kv::plan_row(plan, row)[kv::SPLITS] + kv::BATCH - 1) / kv::BATCH;
#endif
  kv::write_partial(merged + simdgroup * (KV_SLICE + 2), partial, lane);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (simdgroup == 0) {
    for (int other = 1; other < min(n_parts, KV_SIMDGROUPS); other++) {
      kv::combine(partial, kv::read_partial<KV_SLICE>(merged + other * (KV_SLICE + 2), lane));
    }
    // The output is [rows, queries, KV heads, group, dim].
    const int64_t index = int64_t(row) * n_columns + (query * n_heads + head) * group + column % group;
    kv::write_row(out + index * KV_DIM + slice, partial.sum, kv::reciprocal(partial.total), lane);
  }
}
