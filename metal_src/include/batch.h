// The gather's usual case: a simdgroup takes KV_BATCH stored tokens at once, and writes 16 bytes at a time.
#pragma once

#include "format.h"
#include "placement.h"

namespace kv {

// Quantization may carry a finite element past the largest one that the type holds.
METAL_FUNC Element bounded(float x) {
  return static_cast<Element>(x > KV_LARGEST ? KV_LARGEST : x < -KV_LARGEST ? -KV_LARGEST : x);
}

// Whether put_batch() covers records with these sides.
template <typename K, typename V>
struct Batch {
  CONSTANT_INT PLAIN = K::BITS == 0 && V::BITS == 0 && V::ALIGN == 16;
  CONSTANT_INT QUANTIZED =
      K::BITS != 0 && V::BITS != 0 && (K::DIM | V::DIM) % 64 == 0 && K::DIM <= 512 && V::DIM <= 512;
};

#if KV_QUANTIZED
template <int SIZE>
METAL_FUNC void butterflies(thread float* x, int reach) {
  UNROLL
  for (int i = 0; i < SIZE; i++) {
    if ((i & reach) == 0) {
      const float first = x[i];
      x[i] = first + x[i + reach];
      x[i + reach] = first - x[i + reach];
    }
  }
}

// Eight elements from `first` on, in the stored basis.
template <typename S>
METAL_FUNC void decode_eight(thread float* x, const device uint8_t* record, int first) {
  const device ushort* scales = reinterpret_cast<const device ushort*>(record + S::SCALES);
  const device uint* words = reinterpret_cast<const device uint*>(record + S::DATA + first * S::BITS / 8);
  const uint group = S::BITS == 8 ? 0x0178u : uint(scales[1 + first / S::GROUP]);
  UNROLL
  for (int i = 0; i < 8; i++) {
    const uint bits = (words[i * S::BITS / 32] >> (i * S::BITS % 32)) & ((1u << S::BITS) - 1u);
    x[i] = (16.0f * low_of(group) + code_of(bits) * step_of(group)) * scale_of(scales[0]);
  }
}

template <typename T>
METAL_FUNC uint word_of(const thread float* x, int i) {
  if constexpr (sizeof(T) == 4) {
    return as_type<uint>(T(bounded(x[i])));
  } else {
    return uint(as_type<ushort>(T(bounded(x[2 * i])))) | (uint(as_type<ushort>(T(bounded(x[2 * i + 1])))) << 16);
  }
}

// Eight lanes share a row, and each holds eight neighbours out of every 64 elements. So only three
// of the transform's rounds cross lanes. They come in the order of hadamard(), which gives its bits.
template <typename S>
METAL_FUNC void decode_row(device Element* output, const device uint8_t* record, int part) {
  constexpr int size = S::DIM / 8;
  float x[size];
  UNROLL
  for (int i = 0; i < size; i += 8) {
    decode_eight<S>(x + i, record, 8 * (i + part));
  }
  UNROLL
  for (int reach = 1; reach < 8; reach *= 2) {
    butterflies<size>(x, reach);
  }
  UNROLL
  for (int reach = 1; reach < 8; reach *= 2) {
    const float sign = (part & reach) ? -1.0f : 1.0f;
    UNROLL
    for (int i = 0; i < size; i++) {
      x[i] = simd_shuffle_xor(x[i], ushort(reach)) + sign * x[i];
    }
  }
  UNROLL
  for (int reach = 8; reach < (size & -size); reach *= 2) {
    butterflies<size>(x, reach);
  }
  constexpr int n = 16 / sizeof(Element);
  UNROLL
  for (int i = 0; i < size; i += n) {
    uint4 wide;
    wide.x = word_of<Element>(x + i, 0);
    wide.y = word_of<Element>(x + i, 1);
    wide.z = word_of<Element>(x + i, 2);
    wide.w = word_of<Element>(x + i, 3);
    *reinterpret_cast<device uint4*>(output + 8 * (i / 8 * 8 + part) + i % 8) = wide;
  }
}
#endif

template <typename K, typename V>
METAL_FUNC void put_batch(
    device Element* keys,
    device Element* values,
    const device uint8_t* storage,
    const thread Sequence& sequence,
    int first,
    int lane) {
#if KV_QUANTIZED
  static_assert(KV_BATCH == 4, "a token takes eight lanes");
  const device uint8_t* record = storage + locate(sequence, first + lane / 8) * KV_RECORD;
  if constexpr (Batch<K, V>::QUANTIZED) {
    decode_row<K>(keys + lane / 8 * K::DIM, record, lane % 8);
    decode_row<V>(values + lane / 8 * V::DIM, record, lane % 8);
  }
#else
  constexpr int n_key = V::DATA / 16;
  constexpr int n_value = KV_RECORD / 16 - n_key;
  for (int i = lane; i < n_key + n_value; i += 32) {
    uint4 held[KV_BATCH]; // These loads are in flight together.
    UNROLL
    for (int t = 0; t < KV_BATCH; t++) {
      held[t] = reinterpret_cast<const device uint4*>(storage + locate(sequence, first + t) * KV_RECORD)[i];
    }
    device uint4* target = i < n_key ? reinterpret_cast<device uint4*>(keys) + i
                                     : reinterpret_cast<device uint4*>(values) + (i - n_key);
    UNROLL
    for (int t = 0; t < KV_BATCH; t++) {
      target[t * (i < n_key ? n_key : n_value)] = held[t];
    }
  }
#endif
}

} // namespace kv
