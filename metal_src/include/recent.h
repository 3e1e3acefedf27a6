// A quantized layer's ring of recent tokens, which merge.metal attends to and writes.
//
// The ring is short, so a query takes its tokens one by one. The call's own come from its inputs,
// and the ring's slack puts the slots that they go to outside every query's window.
#pragma once

#include "scoring.h"

namespace kv {

typedef Side<Keys::DIM, 0, 0, 0, 0> RingKeys;
typedef Side<Values::DIM, 0, 0, Keys::DIM * sizeof(Element), 0> RingValues;
CONSTANT_INT RING_RECORD = (Keys::DIM + Values::DIM) * sizeof(Element);

// locate(), for a ring. On a pool its pieces are not those of the codes, since its records are larger.
METAL_FUNC int64_t locate_in_ring(const thread Sequence& ring, int position) {
#if KV_PAGED
  const uint slot = position + ring.phase;
  const int64_t piece = ring.pieces[slot / KV_RING_PIECE_TOKENS * ring.members];
  return piece + ring.strip * KV_RING_PIECE_TOKENS + slot % KV_RING_PIECE_TOKENS;
#else
  return locate(ring, position);
#endif
}

// Where a plain row lies, and the distance between its elements.
struct Strided {
  const device Element* first;
  int64_t stride;
};

// One head's recent tokens. Those from `start` on are the call's own.
struct Recent {
  Sequence ring;
  const device uint8_t* records;
#if KV_STORES
  int start;
  Strided inputs[2];
  int64_t token_strides[2];
#endif
};

// SIDE is 0 for the key and 1 for the value.
template <int SIDE>
METAL_FUNC Strided recent_row(const thread Recent& recent, int position) {
#if KV_STORES
  if (position >= recent.start) {
    const Strided inputs = recent.inputs[SIDE];
    return {inputs.first + (position - recent.start) * recent.token_strides[SIDE], inputs.stride};
  }
#endif
  const device uint8_t* record = recent.records + locate_in_ring(recent.ring, position) * RING_RECORD;
  return {reinterpret_cast<const device Element*>(record) + SIDE * Keys::DIM, 1};
}

// This lane's part of the product.
template <int DIM>
METAL_FUNC float lane_product(Row<DIM> query, Strided other, int lane) {
  const Row<DIM> row = read_row<DIM>(other.first, other.stride, lane);
  float product = 0.0f;
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    product += query.at[i] * row.at[i];
  }
  return product;
}

// Every KV_SIMDGROUPS-th token from `position` back to `oldest`.
METAL_FUNC void add_recent(
    thread Partial<KV_SLICE>& partial,
    const thread Recent& recent,
    Strided query,
    Scoring scoring,
    int position,
    int oldest,
    int slice,
    int lane) {
  const Row<Keys::DIM> for_keys = read_row<Keys::DIM>(query.first, query.stride, lane);
#if KV_LATENT
  const Row<Values::DIM> for_values = read_row<Values::DIM>(query.first + Keys::DIM * query.stride, query.stride, lane);
#endif
  constexpr int batch = Keys::DIM <= 128 ? 4 : Keys::DIM <= 256 ? 2 : 1; // loaded together
  NO_UNROLL
  for (; position >= oldest; position -= batch * KV_SIMDGROUPS) {
    float products[batch];
    Row<KV_SLICE> rows[batch];
    UNROLL
    for (int i = 0; i < batch; i++) {
      const int seen = max(position - i * KV_SIMDGROUPS, oldest);
      products[i] = lane_product(for_keys, recent_row<0>(recent, seen), lane);
#if KV_LATENT
      products[i] += lane_product(for_values, recent_row<1>(recent, seen), lane);
#endif
      const Strided summed = recent_row<SUMMED_SIDE>(recent, seen);
      rows[i] = read_row<KV_SLICE>(summed.first + slice * summed.stride, summed.stride, lane);
    }
    UNROLL
    for (int i = 0; i < batch; i++) {
      const Partial<KV_SLICE> alone = {capped(scoring, simd_sum(products[i]) * scoring.scale), 1.0f, rows[i]};
      if (position - i * KV_SIMDGROUPS >= oldest) {
        combine(partial, alone);
      }
    }
  }
}

} // namespace kv
