// The tokens that not every column of a threadgroup sees, taken one by one against one query.
//
// All of them are scored first, lane n keeping the n-th score, and then all are summed. So only
// two rows need registers at a time.
#pragma once

#include "scoring.h"
#include "share.h"

namespace kv {

static_assert(KV_COLUMNS <= 32, "a query's edge tokens must number no more than the lanes");

// One side of the call's own tokens, for one row and head.
struct Inputs {
  const device Element* first;
  int64_t token_stride;
  int64_t stride;
};

METAL_FUNC const device Element* token_of(Inputs inputs, int token) {
  return inputs.first + token * inputs.token_stride;
}

// Of a share's edge tokens, this threadgroup takes every `step`-th from `first`.
struct Edges {
  Share share;
  Sequence sequence;
  const device uint8_t* storage;
  int span;
  int first;
  int step;
#if KV_APPEND
  Inputs inputs[2];
#endif
};

// The position of an edge token, or -1 if the query at `position` does not see it.
METAL_FUNC int edge_position(const thread Edges& edges, int edge, int position) {
  const int keep = edges.sequence.keep;
  const int after_old = edge - edges.share.n_old;
  const int seen = after_old + (after_old < 0 ? keep + edges.share.gap : edges.share.start);
  return seen > position || (seen >= keep && position - seen >= edges.span) ? -1 : seen;
}

// SIDE is 0 for the key and 1 for the value.
template <typename S, int SIDE>
METAL_FUNC Row<S::DIM> edge_row(const thread Edges& edges, int seen, int lane) {
#if KV_APPEND
  if (seen >= edges.share.start) {
    const Inputs inputs = edges.inputs[SIDE];
    return as_stored<S>(token_of(inputs, seen - edges.share.start), inputs.stride, lane);
  }
#endif
  return load_row<S>(edges.storage + locate(edges.sequence, seen) * KV_RECORD, lane);
}

template <typename S, int SIDE>
METAL_FUNC float edge_products(const thread Edges& edges, int position, Row<S::DIM> query, int lane) {
  float products = 0.0f;
  for (int edge = edges.first, n = 0; edge < edges.share.n_old + edges.share.n_new; edge += edges.step) {
    const int seen = edge_position(edges, edge, position);
    if (seen >= 0) {
      const Row<S::DIM> row = edge_row<S, SIDE>(edges, seen, lane);
      float product = 0.0f;
      UNROLL
      for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
        product += query.at[i] * row.at[i];
      }
      product = simd_sum(product) * gain<S>();
      products = lane == n++ ? product : products;
    }
  }
  return products;
}

METAL_FUNC void
add_edges(thread Partial<Summed::DIM>& partial, const thread Edges& edges, int position, float scores, int lane) {
  for (int edge = edges.first, n = 0; edge < edges.share.n_old + edges.share.n_new; edge += edges.step) {
    const int seen = edge_position(edges, edge, position);
    if (seen >= 0) {
      const Partial<Summed::DIM> alone = {
          simd_sum(lane == n++ ? scores : 0.0f), 1.0f, edge_row<Summed, SUMMED_SIDE>(edges, seen, lane)};
      combine(partial, alone);
    }
  }
}

} // namespace kv
