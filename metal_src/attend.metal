// Store a step's tokens and attend over storage where it lies. See docs/kernels.md.
//
// A threadgroup takes one split of one row's history, one KV head, and up to KV_COLUMNS columns,
// a column being one query of one of the query heads that share that KV head. With KV_SPLIT it
// writes partial softmaxes for merge.metal; without, each row is one split and it finishes.
//
//   local position   0 .. keep   | n_old tokens |   ...   start | count tokens
//   seen by          all queries | the earliest |  all queries  | the latest
//
// What all queries see goes through the unmasked sweep. The few tokens at the two edges are
// added one by one, only to the queries that see them, so a NaN there reaches no other.
#include "edge.h"
#include "sweep.h"

KERNEL_BODY {
  constexpr int dim = kv::Summed::DIM;
  // The queries and the weights, and after the sweep its results.
  THREADGROUP_ARRAY uint4 workspace[kv::WORKSPACE];
  THREADGROUP_ARRAY float tops[KV_SIMDGROUPS * kv::TILES * 8];

  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  kv::stamp(next_ticket, thread_position_in_grid);

  const int n_queries = queries_shape[2];
  const int head_columns = queries_shape[1] / plan[kv::HEADS] * n_queries;
  const int n_shares = (head_columns + KV_COLUMNS - 1) / KV_COLUMNS;
  const int share = int(threadgroup_position_in_grid.x) % n_shares;
  const int head = int(threadgroup_position_in_grid.x) / n_shares;
  const int first_column = head * head_columns + share * KV_COLUMNS;
  const int n_columns = min(KV_COLUMNS, head_columns - share * KV_COLUMNS);
  const int item = threadgroup_position_in_grid.y;
#if KV_SPLIT
  const int row = kv::plan_row(plan, plan[kv::ROWS])[item];
  // Partials are [splits, heads, queries, dim + 2].
  device float* written = out + (int64_t(item) * queries_shape[1] * n_queries + first_column) * (dim + 2);
#else
  const int row = item;
#endif
  const device int* fields = kv::plan_row(plan, row);
  const int split = item - fields[kv::FIRST_SPLIT];
  const int n_splits = fields[kv::SPLITS];
  const int start = fields[kv::START];
  const int count = fields[kv::COUNT];
  const int keep = plan[kv::KEEP];
  const int span = plan[kv::SPAN];
  const int n_old = max(start + min(count - span, 0) - keep, 0);
  const int begin = split * plan[kv::SPLIT_TOKENS];
  const int end = count == 0 ? 0 : min(begin + plan[kv::SPLIT_TOKENS], start - n_old);
  const kv::Scoring scoring =
      kv::scoring_of(as_type<float>(plan[kv::SCALE]), as_type<float>(plan[kv::SOFTCAP]));
#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, storage_shape);
#endif
  const kv::History history = {
      kv::readable(storage) + kv::first_record(sequence) * KV_RECORD, sequence, n_old, end};
  const kv::Seat seat = {lane, simdgroup % KV_TEAM, simdgroup / KV_TEAM};
  kv::Cursor cursor; // The first tokens arrive while the queries are staged.
  kv::seek(cursor, history, begin, seat);

  for (int c = simdgroup; c < KV_COLUMNS; c += KV_SIMDGROUPS) {
    const int column = first_column + min(c, n_columns - 1);
    const int64_t offset = kv::row_offset(queries_strides, row, column / n_queries, column % n_queries);
    kv::stage(workspace, kv::read_query(queries + offset, queries_strides[3], lane), c, lane);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  kv::Sweep sweep;
  kv::run_sweep(sweep, history, cursor, scoring, workspace, tops, seat);
#if KV_DIRECT
  // The sums are too many for threadgroup memory, and wait in the output instead.
  device float* results = written;
  kv::end_sweep(sweep, results, n_columns, tops, seat);
  threadgroup_barrier(mem_flags::mem_device);
#else
  threadgroup float* results = reinterpret_cast<threadgroup float*>(workspace);
  kv::end_sweep(sweep, results, n_columns, tops, seat);
  threadgroup_barrier(mem_flags::mem_threadgroup);
#endif

  // Edge tokens are dealt out among the splits from the last one, which has the least history.
  const int first_edge = n_splits - 1 - split;
#if KV_APPEND
  // No threadgroup reads these slots: new tokens are taken from the inputs, and a ring's slack
  // puts the tokens that they replace outside every query's window.
  if (share == 0) {
    const int turn = KV_SIMDGROUPS - 1 - simdgroup;
    for (int t = first_edge + turn * n_splits; t < count; t += KV_SIMDGROUPS * n_splits) {
      device uint8_t* record = kv::writable(storage) + kv::locate(sequence, start + t) * KV_RECORD;
      kv::store_row<kv::Keys>(
          record, keys + kv::row_offset(keys_strides, row, head, t), keys_strides[3], lane);
      kv::store_row<kv::Values>(
          record, values + kv::row_offset(values_strides, row, head, t), values_strides[3], lane);
    }
  }
#endif

  for (int c = simdgroup; c < n_columns; c += KV_SIMDGROUPS) {
    const int query_head = (first_column + c) / n_queries;
    const int query = (first_column + c) % n_queries;
    const int position = start + query;
    kv::Partial<dim> partial = kv::read_partial<dim>(results + c * (dim + 2), lane);
    for (int team = 1; team < kv::TEAMS; team++) {
      kv::combine(partial, kv::read_partial<dim>(results + (team * KV_COLUMNS + c) * (dim + 2), lane));
    }

    for (int edge = first_edge; edge < n_old + count && query < count; edge += n_splits) {
      const int seen = edge < n_old ? keep + edge : start + edge - n_old;
      if (seen > position || (seen >= keep && position - seen >= span)) {
        continue;
      }
      kv::Token token;
#if KV_APPEND
      if (seen >= start) {
        token.key = kv::as_stored<kv::Keys>(
            keys + kv::row_offset(keys_strides, row, head, seen - start), keys_strides[3], lane);
        token.value = kv::as_stored<kv::Values>(
            values + kv::row_offset(values_strides, row, head, seen - start),
            values_strides[3], lane);
      } else
#endif
      {
        const device uint8_t* record = kv::readable(storage) + kv::locate(sequence, seen) * KV_RECORD;
        token.key = kv::load_row<kv::Keys>(record, lane);
        token.value = kv::load_row<kv::Values>(record, lane);
      }
      const int64_t offset = kv::row_offset(queries_strides, row, query_head, query);
      kv::add_token(partial, kv::read_query(queries + offset, queries_strides[3], lane), token, scoring);
    }
#if KV_SINKS
    if (split == 0) {
      const float logit = static_cast<float>(sinks[query_head * sinks_strides[0]]);
      kv::combine(partial, kv::without_value<dim>(logit * LOG2_E, 1.0f));
    }
#endif
    if (query >= count) {
      partial = kv::without_value<dim>(NO_SCORE, 0.0f);
    }
    kv::from_stored_basis<kv::Summed>(partial.sum, lane);
#if KV_SPLIT
#if KV_DIRECT
    simdgroup_barrier(mem_flags::mem_device); // Every lane has read the top that one now replaces.
#endif
    kv::write_partial(written + c * (dim + 2), partial, lane);
#else
    // The output is [rows, queries, heads, dim], the order that a model's next layer reads.
    const int64_t index = (int64_t(row) * n_queries + query) * queries_shape[1] + query_head;
    kv::write_row(out + index * dim, partial.sum, kv::reciprocal(partial.total), lane);
#endif
  }
}
