// Store a step's tokens and attend over storage where it lies. See docs/architecture.md.
//
// A threadgroup takes one split of one row's history, one KV head, and up to KV_COLUMNS columns.
// With KV_SPLIT it writes partial softmaxes for merge.metal; without, each row is one split and
// it finishes.
//
// What all its columns see goes through the unmasked sweep. The few tokens at the two edges (see
// share.h) are added one by one, only to the queries that see them, so a NaN there reaches no other.
//
// With KV_BLOCK, a query's history is the blocks on its list in `chosen`, and there are no edges.
#include "edge.h"
#include "sweep.h"

KERNEL_BODY {
  constexpr int dim = kv::Summed::DIM;
  // The queries and the weights, and after the sweep its results.
  THREADGROUP_ARRAY uint4 workspace[kv::WORKSPACE];
  THREADGROUP_ARRAY uint4 places[2 * kv::STRIDE / 4];
  THREADGROUP_ARRAY float scratch[2 * kv::SCRATCH];
  THREADGROUP_ARRAY uint votes[KV_SIMDGROUPS];

  kv::ThreadCoord coord = kv::coord_of(32 * simdgroup_index_in_threadgroup + thread_index_in_simdgroup);
  kv::Sweep sweep;
  {
    const kv::Share share = kv::share_of(plan, queries_shape, threadgroup_position_in_grid);
#if KV_SPLIT
    if (share.split >= kv::plan_row(plan, share.row)[kv::SPLITS]) {
      return; // The grid is rounded up. Nobody reads this split's partials.
    }
#endif
#if KV_PAGED
    kv::Sequence sequence = kv::open_sequence(plan, share.row, share.head, table, table_shape, member);
#else
    kv::Sequence sequence = kv::open_sequence(plan, share.row, share.head, storage_shape);
#endif
    const device uint8_t* records = kv::readable(storage) + kv::first_record(sequence) * KV_RECORD;
    const int begin = share.split * plan[kv::SPLIT_TOKENS];
#if KV_BLOCK
    const int end = share.n_new == 0 ? 0 : min(begin + plan[kv::SPLIT_TOKENS], chosen_shape[3] * KV_BLOCK);
    const int64_t lists = int64_t(share.row) * chosen_shape[1] + min(share.head, chosen_shape[1] - 1);
    const device int* list = chosen + (lists * chosen_shape[2] + kv::column_of(share, 0).query) * chosen_shape[3];
    const kv::History history = {records, sequence, end, places, list, share.start};
#else
    sequence.phase += share.gap;
    const int end = share.n_new == 0 ? 0 : min(begin + plan[kv::SPLIT_TOKENS], share.start - share.gap);
    const kv::History history = {records, sequence, end, places};
#endif
    kv::Cursor cursor; // The first tokens arrive while the queries are staged.
    kv::seek(cursor, history, begin, coord);
    for (int c = coord.simdgroup; c < KV_COLUMNS; c += KV_SIMDGROUPS) {
      const kv::Column column = kv::column_of(share, min(c, share.n_columns - 1));
      const int64_t offset = kv::row_offset(queries_strides, share.row, column.query_head, column.query);
      kv::stage(workspace, queries + offset, queries_strides[3], c, coord.lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    kv::run_sweep(sweep, history, cursor, kv::scoring_of(plan), workspace, scratch, votes, coord);
  }
  coord = kv::afresh(coord);
  const int lane = coord.lane;
  const int simdgroup = coord.simdgroup;
  kv::post_totals(sweep, scratch, coord);

  // Working this out again leaves its registers to the sweep.
  const kv::Share share = kv::share_of(plan, queries_shape, threadgroup_position_in_grid);
  const kv::Scoring scoring = kv::scoring_of(plan);
  const int row = share.row;
  const int head = share.head;
  const int n_queries = queries_shape[2];
#if KV_SPLIT
  // Partials are [splits, KV heads, columns, dim + 2].
  const int64_t item = threadgroup_position_in_grid.y;
  device float* written =
      out + ((item * queries_shape[1] + head * share.group) * n_queries + share.first_column) * (dim + 2);
#endif
#if KV_DIRECT
  // The sums are too many for threadgroup memory, and wait in the output instead.
  device float* results = written;
  kv::end_sweep(sweep, results, 0, share.n_columns, scratch, coord);
  threadgroup_barrier(mem_flags::mem_device);
#else
  threadgroup float* results = reinterpret_cast<threadgroup float*>(workspace);
  kv::end_sweep(sweep, results, 0, share.n_columns, scratch, coord);
  threadgroup_barrier(mem_flags::mem_threadgroup);
#endif

#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, share.row, share.head, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, share.row, share.head, storage_shape);
#endif
  const int start = kv::plan_row(plan, row)[kv::START];
  const int count = kv::plan_row(plan, row)[kv::COUNT];
  const int n_splits = kv::plan_row(plan, row)[kv::SPLITS];
  // Edge tokens are dealt out among the splits from the last one, which has the least history.
  kv::Edges edges = {
      share, sequence, kv::readable(storage), plan[kv::SPAN], n_splits - 1 - share.split, n_splits};
#if KV_APPEND
  edges.inputs[0] = {keys + kv::row_offset(keys_strides, row, head, 0), keys_strides[2], keys_strides[3]};
  edges.inputs[1] = {
      values + kv::row_offset(values_strides, row, head, 0), values_strides[2], values_strides[3]};
  // No threadgroup reads these slots: new tokens are taken from the inputs, and a ring's slack
  // puts the tokens that they replace outside every query's window.
  if (share.first_column == 0) {
    const int turn = KV_SIMDGROUPS - 1 - simdgroup;
    for (int t = edges.first + turn * n_splits; t < count; t += KV_SIMDGROUPS * n_splits) {
      device uint8_t* record = kv::writable(storage) + kv::locate(sequence, start + t) * KV_RECORD;
      kv::store_row<kv::Keys>(record, kv::token_of(edges.inputs[0], t), edges.inputs[0].stride, lane);
      kv::store_row<kv::Values>(record, kv::token_of(edges.inputs[1], t), edges.inputs[1].stride, lane);
    }
  }
#endif

  UNROLL
  for (int first = 0; first < KV_COLUMNS; first += kv::PASS) {
#if KV_TILEWISE
    if (first > 0) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      kv::end_sweep(sweep, results, first, share.n_columns, scratch, coord);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
#endif
    const int stop = first + kv::PASS < KV_COLUMNS ? min(first + kv::PASS, share.n_columns) : share.n_columns;
    for (int c = first + simdgroup; c < stop; c += KV_SIMDGROUPS) {
      const kv::Column column = kv::column_of(share, c);
      const int position = start + column.query;
#if KV_BLOCK
      const bool has_edges = false;
#else
      const bool has_edges = column.query < count && edges.first < share.n_old + share.n_new;
#endif
      float products = 0.0f;
      if (has_edges) {
        const device kv::Element* query =
            queries + kv::row_offset(queries_strides, row, column.query_head, column.query);
        products = kv::edge_products<kv::Keys, 0>(
            edges, position, kv::read_query<kv::Keys, 0>(query, queries_strides[3], lane), lane);
#if KV_LATENT
        products += kv::edge_products<kv::Values, 1>(
            edges, position, kv::read_query<kv::Values, 1>(query, queries_strides[3], lane), lane);
#endif
      }
      kv::Partial<dim> partial = kv::read_partial<dim>(results + (c - first) * (dim + 2), lane);
      NO_UNROLL
      for (int team = 1; team < kv::TEAMS; team++) {
        kv::combine(partial, kv::read_partial<dim>(results + (team * kv::PASS + c - first) * (dim + 2), lane));
      }
      if (has_edges) {
        kv::add_edges(partial, edges, position, kv::capped(scoring, products * scoring.scale), lane);
      }
#if KV_SINKS
      if (share.split == 0) {
        const float logit = static_cast<float>(sinks[column.query_head * sinks_strides[0]]);
        kv::combine(partial, kv::without_value<dim>(logit * LOG2_E, 1.0f));
      }
#endif
      if (column.query >= count) {
        partial = kv::without_value<dim>(NO_SCORE, 0.0f);
      }
      kv::from_stored_basis<kv::Summed>(partial.sum, lane);
#if KV_SPLIT
#if KV_DIRECT
      simdgroup_barrier(mem_flags::mem_device); // Every lane has read the maximum that one now replaces.
#endif
      kv::write_partial(written + c * (dim + 2), partial, lane);
#else
      // The output is [rows, queries, heads, dim], the order that a model's next layer reads.
      const int64_t index = (int64_t(row) * n_queries + column.query) * queries_shape[1] + column.query_head;
      kv::write_row(out + index * dim, partial.sum, kv::reciprocal(partial.total), lane);
#endif
    }
  }
  // From the coordinates, since the thread's position would hold a register all through the sweep.
  if (simdgroup == 0 && lane < 8 && threadgroup_position_in_grid.x + threadgroup_position_in_grid.y == 0) {
    next_ticket[lane] = 0;
  }
}
