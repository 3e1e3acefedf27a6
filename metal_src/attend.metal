// Store a step's tokens and attend over storage where it lies.
//
// A threadgroup takes one split of one row's history, one KV head, and up to 8 columns, a
// column being one query of one of the query heads that share that KV head. With KV_SPLIT it
// writes partial softmaxes for merge.metal; without, each row is one split and it finishes.
//
//   local position   0 .. keep   | n_old tokens |   ...   start | count tokens
//   seen by          all queries | the earliest |  all queries  | the latest
//
// What all queries see goes through the unmasked sweep. The few tokens at the two edges are
// added one by one, only to the queries that see them, so a NaN there reaches no other.
#include "sweep.h"

KERNEL_BODY {
  typedef kv::Keys Keys;
  typedef kv::Values Values;
  THREADGROUP_ARRAY float staged[8 * Keys::DIM];
  THREADGROUP_ARRAY float partials[8 * (Values::DIM + 2)];
  THREADGROUP_ARRAY float tops[8 * KV_SIMDGROUPS];

  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  kv::stamp(next_ticket, thread_position_in_grid);

  const int n_queries = queries_shape[2];
  const int n_columns = queries_shape[1] / plan[kv::HEADS] * n_queries;
  const int n_tiles = (n_columns + 7) / 8;
  const int first_column = int(threadgroup_position_in_grid.x) % n_tiles * 8;
  const int head = int(threadgroup_position_in_grid.x) / n_tiles;
  const int item = threadgroup_position_in_grid.y;
#if KV_SPLIT
  const int row = kv::plan_row(plan, plan[kv::ROWS])[item];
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
  const kv::Scoring scoring = {
      as_type<float>(plan[kv::SCALE]) * kv::gain<Keys>(), as_type<float>(plan[kv::SOFTCAP])};
#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, storage_shape);
#endif
  const kv::History history = {kv::readable(storage), sequence, n_old, end};
  kv::Cursor cursor; // The first tokens arrive while the queries are staged.
  kv::seek(cursor, history, begin + 16 * simdgroup, lane);

  for (int c = simdgroup; c < 8; c += KV_SIMDGROUPS) {
    const int column = head * n_columns + min(first_column + c, n_columns - 1);
    kv::Row<Keys::DIM> query = kv::read_row<Keys::DIM>(
        queries + kv::row_offset(queries_strides, row, column / n_queries, column % n_queries),
        queries_strides[3], lane);
    kv::to_stored_basis<Keys>(query, lane);
    UNROLL
    for (int i = 0; i < kv::Row<Keys::DIM>::SIZE; i++) {
      if (lane + 32 * i < Keys::DIM) {
        staged[c * Keys::DIM + lane + 32 * i] = query.at[i];
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  kv::Sweep sweep;
  kv::begin_sweep(sweep, staged, lane);
  kv::run_sweep(sweep, history, cursor, scoring, lane);
  kv::end_sweep(sweep, partials, tops, simdgroup, lane);

  // Edge tokens are dealt out among the splits from the last one, which has the least history.
  const int first_edge = n_splits - 1 - split;
#if KV_APPEND
  // No threadgroup reads these slots: new tokens are taken from the inputs, and a ring's slack
  // puts the tokens that they replace outside every query's window.
  if (first_column == 0) {
    const int turn = KV_SIMDGROUPS - 1 - simdgroup;
    for (int t = first_edge + turn * n_splits; t < count; t += KV_SIMDGROUPS * n_splits) {
      device uint8_t* record = kv::writable(storage) + kv::locate(sequence, start + t) * KV_RECORD;
      kv::store_row<Keys>(
          record, keys + kv::row_offset(keys_strides, row, head, t), keys_strides[3], lane);
      kv::store_row<Values>(
          record, values + kv::row_offset(values_strides, row, head, t), values_strides[3], lane);
    }
  }
#endif

  for (int c = simdgroup; c < min(8, n_columns - first_column); c += KV_SIMDGROUPS) {
    const int column = head * n_columns + first_column + c;
    const int position = start + column % n_queries;
    const bool padded = column % n_queries >= count;
    kv::Partial<Values::DIM> partial =
        kv::read_partial<Values::DIM>(partials + c * (Values::DIM + 2), lane);
    const kv::Row<Keys::DIM> query = kv::read_row<Keys::DIM>(staged + c * Keys::DIM, 1, lane);

    for (int edge = first_edge; edge < n_old + count && !padded; edge += n_splits) {
      const int seen = edge < n_old ? keep + edge : start + edge - n_old;
      if (seen > position || (seen >= keep && position - seen >= span)) {
        continue;
      }
      kv::Row<Keys::DIM> key;
      kv::Partial<Values::DIM> token;
#if KV_APPEND
      if (seen >= start) {
        key = kv::as_stored<Keys>(
            keys + kv::row_offset(keys_strides, row, head, seen - start), keys_strides[3], lane);
        token.sum = kv::as_stored<Values>(
            values + kv::row_offset(values_strides, row, head, seen - start),
            values_strides[3], lane);
      } else
#endif
      {
        const device uint8_t* record = history.storage + kv::locate(sequence, seen) * KV_RECORD;
        key = kv::load_row<Keys>(record, lane);
        token.sum = kv::load_row<Values>(record, lane);
      }
      float product = 0.0f;
      UNROLL
      for (int i = 0; i < kv::Row<Keys::DIM>::SIZE; i++) {
        product += query.at[i] * key.at[i];
      }
      token.top = kv::score(scoring, simd_sum(product));
      token.total = 1.0f;
      kv::combine(partial, token);
    }
#if KV_SINKS
    if (split == 0) {
      const float logit = static_cast<float>(sinks[column / n_queries * sinks_strides[0]]);
      kv::combine(partial, kv::without_value<Values::DIM>(logit * LOG2_E, 1.0f));
    }
#endif
    if (padded) {
      partial = kv::without_value<Values::DIM>(NO_SCORE, 0.0f);
    }
    kv::from_stored_basis<Values>(partial.sum, lane);
    // Outputs are [rows or splits, queries, heads, dim], the order that a model's next layer reads.
    const int64_t index =
        (int64_t(item) * n_queries + column % n_queries) * queries_shape[1] + column / n_queries;
#if KV_SPLIT
    kv::write_partial(out + index * (Values::DIM + 2), partial, lane);
#else
    kv::write_average(out + index * Values::DIM, partial, lane);
#endif
  }
}
