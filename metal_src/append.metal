// Write new keys and values into storage, in place. One simdgroup per token and head.
#include "format.h"
#include "placement.h"

KERNEL_BODY {
  kv::stamp(next_ticket, thread_position_in_grid);
  const int lane = thread_index_in_simdgroup;
  const int token = threadgroup_position_in_grid.x * KV_SIMDGROUPS + simdgroup_index_in_threadgroup;
  const int head = threadgroup_position_in_grid.y;
  const int row = threadgroup_position_in_grid.z;
  const device int* fields = kv::plan_row(plan, row);

  // In a write longer than the ring, two tokens would race for a slot: the earlier is skipped.
  const bool skipped = token >= fields[kv::SKIP_FROM] && token < fields[kv::SKIP_TO];
  if (token >= fields[kv::COUNT] || skipped) {
    return;
  }
#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, storage_shape);
#endif
  const int64_t index = kv::locate(sequence, fields[kv::START] + token);
  device uint8_t* record = kv::writable(storage) + index * KV_RECORD;
  kv::store_row<kv::Keys>(
      record, keys + kv::row_offset(keys_strides, row, head, token), keys_strides[3], lane);
  kv::store_row<kv::Values>(
      record, values + kv::row_offset(values_strides, row, head, token), values_strides[3], lane);
}
