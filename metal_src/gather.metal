// Copy tokens out as dense arrays, oldest first. A simdgroup takes KV_BATCH tokens of one head.
//
// With KV_NEW, the call's own tokens come from its inputs, as storage would give them back.
// With KV_LISTED, they are those at `positions`, and a position that the row lacks gives zeros.
// With KV_SCREEN, what is not finite comes out as zero and is reported: see kvcache/step/attention.py.
#include "batch.h"

namespace kv {

// Each of these returns how many elements this lane has screened out.
METAL_FUNC int put(device Element* output, Element x) {
#if KV_SCREEN
  if ((as_type<uint>(static_cast<float>(x)) & 0x7f800000u) == 0x7f800000u) {
    *output = static_cast<Element>(0.0f);
    return 1;
  }
#endif
  *output = x;
  return 0;
}

template <typename S, typename Input>
METAL_FUNC int put_plain(device Element* output, Input input, int64_t stride, int lane) {
  int screened = 0;
  for (int d = lane; d < S::DIM; d += 32) {
    screened += put(output + d, input[d * stride]);
  }
  return screened;
}

#if KV_LISTED
template <typename S>
METAL_FUNC void put_zeros(device Element* output, int lane) {
  for (int d = lane; d < S::DIM; d += 32) {
    output[d] = static_cast<Element>(0.0f);
  }
}
#endif

template <typename S>
METAL_FUNC int put_decoded(device Element* output, Row<S::DIM> row, int lane) {
  from_stored_basis<S>(row, lane);
  int screened = 0;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    if (lane + 32 * i < S::DIM) {
      screened += put(output + lane + 32 * i, bounded(row.at[i]));
    }
  }
  return screened;
}

template <typename S>
METAL_FUNC int put_stored(device Element* output, const device uint8_t* record, int lane) {
  if constexpr (S::BITS == 0) {
    return put_plain<S>(output, reinterpret_cast<const device Element*>(record + S::DATA), 1, lane);
  } else {
    return put_decoded<S>(output, load_row<S>(record, lane), lane);
  }
}

template <typename S, typename Input>
METAL_FUNC int put_new(device Element* output, Input input, int64_t stride, int lane) {
  if constexpr (S::BITS == 0) {
    return put_plain<S>(output, input, stride, lane);
  } else {
    return put_decoded<S>(output, as_stored<S>(input, stride, lane), lane);
  }
}

} // namespace kv

KERNEL_BODY {
  typedef kv::Keys Keys;
  typedef kv::Values Values;
  kv::stamp(next_ticket, thread_position_in_grid);
  const int lane = thread_index_in_simdgroup;
  const int first = (threadgroup_position_in_grid.x * KV_SIMDGROUPS + simdgroup_index_in_threadgroup) * KV_BATCH;
  const int head = threadgroup_position_in_grid.y;
  const int row = threadgroup_position_in_grid.z;
  const int start = kv::plan_row(plan, row)[kv::START];
#if KV_LISTED
  const int length = positions_shape[2];
#else
  const int length = start + kv::plan_row(plan, row)[kv::COUNT];
#endif
#if KV_PAGED
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, table, table_shape, member);
#else
  const kv::Sequence sequence = kv::open_sequence(plan, row, head, storage_shape);
#endif
  const int64_t strip = (int64_t(row) * plan[kv::HEADS] + head) * length;
#if !KV_LISTED
#if !KV_SCREEN
  if constexpr (kv::Batch<Keys, Values>::PLAIN || kv::Batch<Keys, Values>::QUANTIZED) {
#if KV_NEW
    const int n_stored = start;
#else
    const int n_stored = length;
#endif
    if (first + KV_BATCH <= n_stored) {
      kv::put_batch<Keys, Values>(
          seen_keys + (strip + first) * Keys::DIM, seen_values + (strip + first) * Values::DIM,
          kv::readable(storage), sequence, first, lane);
      return;
    }
  }
#endif
#endif
  NO_UNROLL
  for (int token = first; token < min(first + KV_BATCH, length); token++) {
    device kv::Element* key = seen_keys + (strip + token) * Keys::DIM;
    device kv::Element* value = seen_values + (strip + token) * Values::DIM;
    int screened = 0;
#if KV_LISTED
    const int position = positions[kv::row_offset(positions_strides, row, head, token)];
    if (position < 0 || position >= start + kv::plan_row(plan, row)[kv::COUNT]) {
      kv::put_zeros<Keys>(key, lane);
      kv::put_zeros<Values>(value, lane);
      continue;
    }
#else
    const int position = token;
#endif
#if KV_NEW
    if (token >= start) {
      screened += kv::put_new<Keys>(
          key, keys + kv::row_offset(keys_strides, row, head, token - start), keys_strides[3], lane);
      screened += kv::put_new<Values>(
          value, values + kv::row_offset(values_strides, row, head, token - start),
          values_strides[3], lane);
    } else
#endif
    {
      const device uint8_t* record = kv::readable(storage) + kv::locate(sequence, position) * KV_RECORD;
      // Both loads come before either store, which a compiler must fear could change them.
      if constexpr (Keys::BITS != 0 && Values::BITS != 0) {
        const kv::Row<Keys::DIM> key_row = kv::load_row<Keys>(record, lane);
        const kv::Row<Values::DIM> value_row = kv::load_row<Values>(record, lane);
        screened += kv::put_decoded<Keys>(key, key_row, lane);
        screened += kv::put_decoded<Values>(value, value_row, lane);
      } else {
        screened += kv::put_stored<Keys>(key, record, lane);
        screened += kv::put_stored<Values>(value, record, lane);
      }
    }
#if KV_SCREEN
    const bool unsound = simd_sum(float(screened)) > 0.0f;
    if (lane == 0) {
      const uint reach = token < plan[kv::KEEP] ? uint(length) : uint(token) + uint(plan[kv::SPAN]);
      spoils_below[strip + token] = unsound ? reach : 0u;
    }
#endif
  }
}
