// 8-bit and 4-bit rows. kvcache/spec/quantize.py gives the scheme and produces the same bits: every
// product here is exact, so it makes no difference whether the compiler fuses it with a sum.
#pragma once

#include "row.h"

namespace kv {

// The unnormalised Walsh-Hadamard transform, over blocks of the largest power of two in DIM.
template <int DIM>
METAL_FUNC void hadamard(thread Row<DIM>& row, int lane) {
  constexpr int block = DIM & -DIM;
  UNROLL
  for (int reach = 1; reach < (block < 32 ? block : 32); reach *= 2) {
    UNROLL
    for (int i = 0; i < Row<DIM>::SIZE; i++) {
      const float other = simd_shuffle_xor(row.at[i], ushort(reach));
      row.at[i] = (lane & reach) ? other - row.at[i] : row.at[i] + other;
    }
  }
  UNROLL
  for (int reach = 1; reach < block / 32; reach *= 2) {
    UNROLL
    for (int i = 0; i < Row<DIM>::SIZE; i++) {
      if ((i & reach) == 0) {
        const float first = row.at[i];
        row.at[i] = first + row.at[i + reach];
        row.at[i + reach] = first - row.at[i + reach];
      }
    }
  }
}

// The inverse of hadamard(). Dividing first keeps the sums from overflowing.
template <int DIM>
METAL_FUNC void rotate(thread Row<DIM>& row, int lane) {
  UNROLL
  for (int i = 0; i < Row<DIM>::SIZE; i++) {
    row.at[i] *= 1.0f / float(DIM & -DIM);
  }
  hadamard(row, lane);
}

// An element is scale * (16 * low + code * step). With 8 bits, low is -8 and step is 1.
template <int DIM>
struct Codes {
  uint scale; // bfloat16 bits
  Row<DIM> code;
  Row<DIM> low;
  Row<DIM> step;
};

// Bits under this exponent count in ones. That spares a conversion, which is slow on an Apple GPU.
METAL_FUNC float plus_2_23(uint bits) {
  return as_type<float>(0x4b000000u | bits);
}

METAL_FUNC float code_of(uint bits) {
  return plus_2_23(bits) - 8388608.0f;
}

METAL_FUNC float low_of(uint group) {
  return plus_2_23(group & 255u) - (8388608.0f + 128.0f);
}

METAL_FUNC float step_of(uint group) {
  return as_type<float>(0x47000000u | (group & 0xff00u)) - 32768.0f;
}

template <int BITS>
METAL_FUNC float nearest_code(float x, float low, float step) {
  return min(max(rint((x - 16.0f * low) / step), 0.0f), float((1 << BITS) - 1));
}

template <int GROUP>
METAL_FUNC int group_sum(int x) {
  UNROLL
  for (int reach = 1; reach < GROUP; reach *= 2) {
    x += simd_shuffle_xor(x, ushort(reach));
  }
  return x;
}

// The least-squares line through a group's (code, x) pairs. Integer sums are exact in any order.
template <int GROUP>
METAL_FUNC void refit(thread float& low, thread float& step, int x, int code) {
  const int codes = group_sum<GROUP>(code);
  const int xs = group_sum<GROUP>(x);
  const int spread = GROUP * group_sum<GROUP>(code * code) - codes * codes;
  const int slope = GROUP * group_sum<GROUP>(code * x) - codes * xs;
  step = min(max(rint(float(slope) / float(max(spread, 1))), 1.0f), 255.0f);
  low = min(max(rint(float(xs - int(step) * codes) / float(16 * GROUP)), -128.0f), 127.0f);
}

template <typename S>
METAL_FUNC Codes<S::DIM> encode(Row<S::DIM> row, int lane) {
  rotate(row, lane);
  // Magnitudes are compared as integers, where NaN sorts above infinity instead of vanishing.
  uint largest = 0;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    largest = max(largest, as_type<uint>(row.at[i]) & 0x7fffffffu);
  }
  UNROLL
  for (int reach = 1; reach < 32; reach *= 2) {
    largest = max(largest, simd_shuffle_xor(largest, ushort(reach)));
  }
  const bool finite = largest < 0x7f800000u;
  const bool usable = finite && largest >= 0x0d800000u; // 2^-100
  const float unit = as_type<float>(largest) / (S::BITS == 8 ? 127.0f : 1900.0f);

  Codes<S::DIM> codes;
  codes.scale = usable ? (as_type<uint>(unit) + 0xffffu) >> 16 : finite ? 0u : 0x7fc0u;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    const float x = usable ? row.at[i] / scale_of(codes.scale) : 0.0f;
    float low = -8.0f;
    float step = 1.0f;
    if constexpr (S::BITS == 4) {
      float least = x;
      float most = x;
      UNROLL
      for (int reach = 1; reach < S::GROUP; reach *= 2) {
        least = min(least, simd_shuffle_xor(least, ushort(reach)));
        most = max(most, simd_shuffle_xor(most, ushort(reach)));
      }
      low = rint(least / 16.0f);
      step = max(rint((most - 16.0f * low) / 15.0f), 1.0f);
      refit<S::GROUP>(low, step, int(rint(x)), int(nearest_code<4>(x, low, step)));
    }
    codes.code.at[i] = nearest_code<S::BITS>(x, low, step);
    codes.low.at[i] = low;
    codes.step.at[i] = step;
  }
  return codes;
}

template <typename S>
METAL_FUNC Row<S::DIM> decode(Codes<S::DIM> codes) {
  Row<S::DIM> row;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    const float level = 16.0f * codes.low.at[i] + codes.code.at[i] * codes.step.at[i];
    row.at[i] = level * scale_of(codes.scale);
  }
  return row;
}

// At SCALES lie 16-bit words: the row's scale, then with 4 bits one (low + 128, step) per group.
template <typename S>
METAL_FUNC void write_codes(device uint8_t* record, Codes<S::DIM> codes, int lane) {
  device ushort* scales = reinterpret_cast<device ushort*>(record + S::SCALES);
  if (lane == 0) {
    scales[0] = ushort(codes.scale);
  }
  device uint8_t* bytes = record + S::DATA + uint(lane) * S::BITS / 8;
  device ushort* groups = scales + 1 + uint(lane) / S::GROUP;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    const bool inside = holds<S::DIM>(lane, i);
    const uint code = uint(codes.code.at[i]);
    if constexpr (S::BITS == 8) {
      if (inside) {
        bytes[32 * i] = uint8_t(code);
      }
    } else {
      const uint next = simd_shuffle_xor(code, ushort(1));
      if (inside && lane % 2 == 0) {
        bytes[16 * i] = uint8_t(code | (next << 4));
      }
      if (inside && lane % S::GROUP == 0) {
        const uint group = uint(codes.low.at[i] + 128.0f) | (uint(codes.step.at[i]) << 8);
        groups[32 / S::GROUP * i] = ushort(group);
      }
    }
  }
}

template <typename S>
METAL_FUNC Codes<S::DIM> read_codes(const device uint8_t* record, int lane) {
  const device ushort* scales = reinterpret_cast<const device ushort*>(record + S::SCALES);
  Codes<S::DIM> codes;
  codes.scale = scales[0];
  const device uint8_t* bytes = record + S::DATA + uint(lane) * S::BITS / 8;
  const device ushort* groups = scales + 1 + uint(lane) / S::GROUP;
  UNROLL
  for (int i = 0; i < Row<S::DIM>::SIZE; i++) {
    codes.code.at[i] = 0.0f;
    codes.low.at[i] = 0.0f;
    codes.step.at[i] = 0.0f;
    if (holds<S::DIM>(lane, i)) {
      const uint group = S::BITS == 8 ? 0x0178u : uint(groups[32 / S::GROUP * i]);
      const uint bits = bytes[4 * S::BITS * i];
      codes.code.at[i] = code_of(S::BITS == 8 ? bits : (bits >> (lane % 2 * 4)) & 15u);
      codes.low.at[i] = low_of(group);
      codes.step.at[i] = step_of(group);
    }
  }
  return codes;
}

} // namespace kv
