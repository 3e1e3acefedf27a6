// Line up the index rows that a call's summaries are made of: the KV_GROUP - 1 stored ones before
// the call, and then its own. One simdgroup for each. Those before position 0 are zeros.
#include "format.h"
#include "placement.h"

KERNEL_BODY {
  typedef kv::Side<kv::Keys::DIM + kv::Values::DIM, 0, 0, 0, 0> Whole;
  kv::stamp(next_ticket, thread_position_in_grid);
  const int lane = thread_index_in_simdgroup;
  const int place = threadgroup_position_in_grid.x * KV_SIMDGROUPS + simdgroup_index_in_threadgroup;
  const int row = threadgroup_position_in_grid.y;
  const int n_tokens = given_shape[2];
  const int token = place - (KV_GROUP - 1);
  if (token >= n_tokens) {
    return;
  }
  const int position = kv::plan_row(plan, row)[kv::START] + token;
  device kv::Element* written = lined + (int64_t(row) * (n_tokens + KV_GROUP - 1) + place) * Whole::DIM;
  device uint8_t* record = reinterpret_cast<device uint8_t*>(written);
  if (token >= 0) {
    kv::store_row<Whole>(record, given + kv::row_offset(given_strides, row, 0, token), given_strides[3], lane);
    if (lane == 0) {
      firsts[int64_t(row) * n_tokens + token] = position - (KV_GROUP - 1);
      ends[int64_t(row) * n_tokens + token] = position % KV_GROUP == KV_GROUP - 1;
    }
  } else if (position >= 0) {
#if KV_PAGED
    const kv::Sequence sequence = kv::open_sequence(plan, row, 0, table, table_shape, member);
#else
    const kv::Sequence sequence = kv::open_sequence(plan, row, 0, storage_shape);
#endif
    const device uint8_t* stored = kv::readable(storage) + kv::locate(sequence, position) * KV_RECORD;
    kv::store_row<Whole>(record, reinterpret_cast<const device kv::Element*>(stored), 1, lane);
  } else {
    for (int d = lane; d < Whole::DIM; d += 32) {
      written[d] = static_cast<kv::Element>(0.0f);
    }
  }
}
