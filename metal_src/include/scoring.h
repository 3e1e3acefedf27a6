// What a query meets, and how the product becomes a score.
#pragma once

#include "format.h"
#include "softmax.h"

namespace kv {

// In latent attention a query meets both sides of a record, and the key side is what is summed.
#if KV_LATENT
typedef Keys Summed;
#else
typedef Values Summed;
#endif

// In the stored basis.
struct Query {
  Row<Keys::DIM> for_key;
#if KV_LATENT
  Row<Values::DIM> for_value;
#endif
};

template <typename Input>
METAL_FUNC Query read_query(Input input, int64_t stride, int lane) {
  Query query;
  query.for_key = read_row<Keys::DIM>(input, stride, lane);
  to_stored_basis<Keys>(query.for_key, lane);
#if KV_LATENT
  query.for_value = read_row<Values::DIM>(input + Keys::DIM * stride, stride, lane);
  to_stored_basis<Values>(query.for_value, lane);
#endif
  return query;
}

// A score, in base 2, is capped(product * scale).
struct Scoring {
  float scale;
  float cap;
};

METAL_FUNC Scoring scoring_of(float scale, float softcap) {
#if KV_SOFTCAP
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
