// Merge the partial softmaxes of a row's splits, in a fixed order. A threadgroup takes KV_SLICE
// elements of one query's output, so that a wide head costs threadgroups rather than registers.
//
// With KV_RECENT, the splits of a second sweep, over the layer's recent tokens, join them.
#include "placement.h"
#include "softmax.h"

namespace kv {

// Every KV_SIMDGROUPS-th split of a row from `split` on. `partials` begins at this column's first.
METAL_FUNC void add_splits(
    thread Partial<KV_SLICE>& partial,
    const device float* partials,
    const device int* fields,
    int64_t n_columns,
    int slice,
    int split,
    int lane) {
  const int first = fields[FIRST_SPLIT];
  const int n_splits = fields[SPLITS];
  constexpr int batch = 8; // Splits are loaded together, since waiting for them is all the cost.
  for (; split < n_splits; split += batch * KV_SIMDGROUPS) {
    Partial<KV_SLICE> held[batch];
    UNROLL
    for (int i = 0; i < batch; i++) {
      const int64_t item = first + min(split + i * KV_SIMDGROUPS, n_splits - 1);
      const device float* source = partials + item * n_columns * (KV_DIM + 2);
      held[i] = {source[KV_DIM], source[KV_DIM + 1], read_row<KV_SLICE>(source + slice, 1, lane)};
    }
    UNROLL
    for (int i = 0; i < batch; i++) {
      if (split + i * KV_SIMDGROUPS < n_splits) {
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
  const int64_t n_columns = threadgroups_per_grid.x;
  const int column = threadgroup_position_in_grid.x;
  const int row = threadgroup_position_in_grid.y;
  const int slice = threadgroup_position_in_grid.z * KV_SLICE;
  const int64_t offset = int64_t(column) * (KV_DIM + 2);

  kv::Partial<KV_SLICE> partial = kv::without_value<KV_SLICE>(NO_SCORE, 0.0f);
  kv::add_splits(partial, partials + offset, kv::plan_row(plan, row), n_columns, slice, simdgroup, lane);
#if KV_RECENT
  // From the last simdgroup, which has had the fewest.
  const int turn = KV_SIMDGROUPS - 1 - simdgroup;
  kv::add_splits(partial, recent_partials + offset, kv::plan_row(recent_plan, row), n_columns, slice, turn, lane);
  const int n_splits = KV_SIMDGROUPS;
#else
  const int n_splits = kv::plan_row(plan, row)[kv::SPLITS];
#endif
  kv::write_partial(merged + simdgroup * (KV_SLICE + 2), partial, lane);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (simdgroup == 0) {
    for (int other = 1; other < min(n_splits, KV_SIMDGROUPS); other++) {
      kv::combine(partial, kv::read_partial<KV_SLICE>(merged + other * (KV_SLICE + 2), lane));
    }
    // Partials are [splits, KV heads, queries, group, dim + 2], and the output
    // [rows, queries, KV heads, group, dim].
    const int n_queries = partials_shape[2];
    const int group = partials_shape[3];
    const int head = column / group / n_queries;
    const int query = column / group % n_queries;
    const int64_t index = row * n_columns + (query * partials_shape[1] + head) * group + column % group;
    kv::write_row(out + index * KV_DIM + slice, partial.sum, kv::reciprocal(partial.total), lane);
  }
}
