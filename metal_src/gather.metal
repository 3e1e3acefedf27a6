// Copy stored tokens out as dense arrays, oldest first. One simdgroup per token and head.
#include "format.h"
#include "placement.h"

namespace kv {

template <typename S>
METAL_FUNC void emit(device Element* output, const device uint8_t* record, int lane) {
  if constexpr (S::BITS != 0) {
    Row<S::DIM> row = load_row<S>(record, lane);
    from_stored_basis<S>(row, lane);
    // Quantization may carry a finite element past the largest one that the type holds.
    UNROLL
    for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
      const float x = row.at[i];
      row.at[i] = x > KV_LARGEST ? KV_LARGEST : x < -KV_LARGEST ? -KV_LARGEST : x;
    }
    write_row(output, row, 1.0f, lane);
  } else {
    for (int d = lane; d < S::DIM; d += 32) {
      output[d] = reinterpret_cast<const device Element*>(record + S::DATA)[d];
    }
  }
}

} // namespace kv

KERNEL_BODY {
  kv::stamp(next_ticket, thread_position_in_grid);
  const int lane = thread_index_in_simdgroup;
  const int token = threadgroup_position_in_grid.x * KV_SIMDGROUPS + simdgroup_index_in_threadgroup;
  const int head = threadgroup_position_in_grid.y;
  const int row = threadgroup_position_in_grid.z;
  const int length = kv::plan_row(plan, row)[kv::START] + kv::plan_row(plan, row)[kv::COUNT];
  if (token >= length) {
    return;
  }
#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, table, table_shape, layer_lane);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, storage_shape);
#endif
  const device uint8_t* record = kv::readable(storage) + kv::locate(sequence, token) * KV_RECORD;
  const int64_t index = (int64_t(row) * plan[kv::HEADS] + head) * length + token;
  if constexpr (kv::Keys::BITS == 0 && kv::Values::BITS == 0 && kv::Values::ALIGN == 16) {
    // The usual case: the whole record goes in 16-byte pieces.
    constexpr int n_key = kv::Values::DATA / 16;
    constexpr int n_value = KV_RECORD / 16 - n_key;
    for (int i = lane; i < n_key + n_value; i += 32) {
      device uint4* target = i < n_key
          ? reinterpret_cast<device uint4*>(keys) + index * n_key + i
          : reinterpret_cast<device uint4*>(values) + index * n_value + (i - n_key);
      *target = reinterpret_cast<const device uint4*>(record)[i];
    }
  } else {
    kv::emit<kv::Keys>(keys + index * kv::Keys::DIM, record, lane);
    kv::emit<kv::Values>(values + index * kv::Values::DIM, record, lane);
  }
}
