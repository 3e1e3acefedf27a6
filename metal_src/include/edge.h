// One token against one query, for the tokens that not every query of a call sees.
#pragma once

#include "scoring.h"

namespace kv {

struct Token {
  Row<Keys::DIM> key;
  Row<Values::DIM> value;
};

// This lane's share of a product in the stored basis.
template <typename S>
METAL_FUNC float lane_product(Row<S::DIM> first, Row<S::DIM> second) {
  float product = 0.0f;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    product += first.at[i] * second.at[i];
  }
  return product * gain<S>();
}

METAL_FUNC void
add_token(thread Partial<Summed::DIM>& partial, Query query, Token token, Scoring scoring) {
  float product = lane_product<Keys>(query.for_key, token.key);
#if KV_LATENT
  product += lane_product<Values>(query.for_value, token.value);
  const Row<Summed::DIM> summed = token.key;
#else
  const Row<Summed::DIM> summed = token.value;
#endif
  const Partial<Summed::DIM> alone = {capped(scoring, simd_sum(product) * scoring.scale), 1.0f, summed};
  combine(partial, alone);
}

} // namespace kv
