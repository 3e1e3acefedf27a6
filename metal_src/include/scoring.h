// What a query meets, and how the product becomes a score.
#pragma once

#include "format.h"
#include "placement.h"
#include "softmax.h"

namespace kv {

// In latent attention a query meets both sides of a record, and the key side is what is summed.
#if KV_LATENT
typedef Keys Summed;
CONSTANT_INT SUMMED_SIDE = 0;
#else
typedef Values Summed;
CONSTANT_INT SUMMED_SIDE = 1;
#endif

// The part of a query that meets one side, in the stored basis.
template <typename S, int SIDE>
METAL_FUNC Row<S::DIM> read_query(const device Element* query, int64_t stride, int lane) {
  Row<S::DIM> row = read_row<S::DIM>(query + SIDE * Keys::DIM * stride, stride, lane);
  to_stored_basis<S>(row, lane);
  return row;
}

// A score, in base 2, is capped(product * scale).
struct Scoring {
  float scale;
  float cap;
};

METAL_FUNC Scoring scoring_of(const device int* plan) {
  const float scale = as_type<float>(plan[SCALE]);
#if KV_SOFTCAP
  const float softcap = as_type<float>(plan[SOFTCAP]);
  return {scale / softcap, softcap * LOG2_E};
#else
  return {scale * LOG2_E, 0.0f};
#endif
}

METAL_FUNC float capped(Scoring scoring, float scaled) {
#if KV_SOFTCAP
  return precise::tanh(scaled) * scoring.cap;
#else
  return scaled;
#endif
}

} // namespace kv
