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
  constexpr int batch = 8; // Splits are loaded together, since waiting for them is all the cost.
  for (int split = simdgroup; split < n_splits; split += batch * KV_SIMDGROUPS) {
    kv::Partial<KV_DIM> held[batch];
    UNROLL
    for (int i = 0; i < batch; i++) {
      const int64_t item = first + min(split + i * KV_SIMDGROUPS, n_splits - 1);
      held[i] = kv::read_partial<KV_DIM>(partials + (item * n_columns + column) * (KV_DIM + 2), lane);
    }
    UNROLL
    for (int i = 0; i < batch; i++) {
      if (split + i * KV_SIMDGROUPS < n_splits) {
        kv::combine(partial, held[i]);
      }
    }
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
