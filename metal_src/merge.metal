// Merge the partial softmaxes of a row's splits, in a fixed order. One threadgroup per query.
#include "placement.h"
#include "softmax.h"

KERNEL_BODY {
  THREADGROUP_ARRAY float merged[KV_SIMDGROUPS * (KV_DIM + 2)];
  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  const int64_t n_columns = threadgroups_per_grid.x;
  const int column = threadgroup_position_in_grid.x;
  const int row = threadgroup_position_in_grid.y;
  const int first = kv::plan_row(plan, row)[kv::FIRST_SPLIT];
  const int n_splits = kv::plan_row(plan, row)[kv::SPLITS];

  kv::Partial<KV_DIM> partial = kv::without_value<KV_DIM>(NO_SCORE, 0.0f);
  for (int split = simdgroup; split < n_splits; split += KV_SIMDGROUPS) {
    const int64_t index = (first + split) * n_columns + column;
    kv::combine(partial, kv::read_partial<KV_DIM>(partials + index * (KV_DIM + 2), lane));
  }
  kv::write_partial(merged + simdgroup * (KV_DIM + 2), partial, lane);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (simdgroup == 0) {
    for (int other = 1; other < min(n_splits, KV_SIMDGROUPS); other++) {
      kv::combine(partial, kv::read_partial<KV_DIM>(merged + other * (KV_DIM + 2), lane));
    }
    kv::write_average(out + (row * n_columns + column) * KV_DIM, partial, lane);
  }
}
