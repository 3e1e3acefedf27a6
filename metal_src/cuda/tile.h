// tile.h for CUDA: 16-bit operands go to the tensor cores, float32 ones through shuffles.
#pragma once

#include "base.h"

namespace kv {

METAL_FUNC int tile_row(int lane) {
  return lane >> 2;
}

METAL_FUNC int tile_quad(int lane) {
  return lane & 3;
}

METAL_FUNC ushort row_bit(int bit) {
  return ushort(4 << bit);
}

METAL_FUNC ushort quad_bit(int bit) {
  return ushort(1 << bit);
}

template <typename E>
struct Pair {
  uint bits;
};

template <>
struct Pair<float> {
  float first;
  float second;
};

template <typename E>
METAL_FUNC Pair<E> pair_of_floats(float first, float second) {
  if constexpr (sizeof(E) == 4) {
    return {first, second};
  } else if constexpr (cuda::std::is_same_v<E, half>) {
    return {as_type<uint>(__floats2half2_rn(first, second))};
  } else {
    return {as_type<uint>(__floats2bfloat162_rn(first, second))};
  }
}

template <typename E>
METAL_FUNC Pair<E> pair_of_word(uint word) {
  return {word};
}

METAL_FUNC uint halves(uint first, uint second, int which) {
  return __byte_perm(first, second, which ? 0x7632 : 0x5410);
}

// The tensor cores take their right operand transposed. Float32 ones keep Metal's order.
METAL_FUNC int operand_slot(int lane) {
  return sizeof(KV_ELEMENT) == 2 ? lane : 8 * tile_quad(lane) + tile_row(lane);
}

METAL_FUNC uint operand_place(uint k, uint column) {
  return sizeof(KV_ELEMENT) == 2 ? 8 * column + k : column / 2 * 16 + 2 * k + column % 2;
}

METAL_FUNC uint transposed(uint bits) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(bits));
  return bits;
}

// What two floats lost in becoming `bits`.
template <typename E>
METAL_FUNC uint residues(const float* two, uint bits) {
  const float first = static_cast<float>(as_type<E>(ushort(bits)));
  const float second = static_cast<float>(as_type<E>(ushort(bits >> 16)));
  return pair_of_floats<E>(two[0] - first, two[1] - second).bits;
}

// A byte b, read as a bfloat16, is b * 2^-133. So a mask and one fused multiply decode two codes.
// Steps are kept 2^120 too large, the most that fits, which leaves levels 2^13 too small.
template <typename E>
struct Levels {
  CONSTANT_INT SHRINK = sizeof(E) == 2 ? 1 << 13 : 1;
  Pair<E> low;
  Pair<E> step;
};

METAL_FUNC uint fma_of_halves(uint a, uint b, uint c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// 2^exponent in both halves.
METAL_FUNC uint powers(int exponent) {
  return uint(exponent + 127) * 0x00800080u;
}

template <typename E>
METAL_FUNC Levels<E> levels_of(uint first, uint second) {
  const uint groups = halves(first, second, 0);
  const uint lows = groups & 0x00ff00ffu;
  const uint steps = __byte_perm(groups, 0, 0x4341);
  if constexpr (sizeof(E) == 2) {
    return {
        {fma_of_halves(lows, powers(124), powers(-2) | 0x80008000u)},
        {fma_of_halves(fma_of_halves(steps, powers(127), 0), powers(126), 0)}};
  } else {
    return {
        {float(lows & 255u) * 16.0f - 2048.0f, float(lows >> 16) * 16.0f - 2048.0f},
        {float(steps & 255u), float(steps >> 16)}};
  }
}

template <int BITS, typename E>
METAL_FUNC Pair<E> pair_of_codes(Levels<E> levels, uint word, int which) {
  const uint bytes = BITS * which < 8 ? word : __byte_perm(word, 0, 0x4341);
  const bool high = BITS == 4 && which % 2; // Such a code stays in place, 16 times too large.
  const uint codes = bytes & (high ? 0x00f000f0u : 0x00010001u * ((1u << BITS) - 1u));
  if constexpr (sizeof(E) == 2) {
    const uint step = high ? fma_of_halves(levels.step.bits, powers(-4), 0) : levels.step.bits;
    return {fma_of_halves(codes, step, levels.low.bits)};
  } else {
    return {
        fma(float((codes & 255u) >> 4 * high), levels.step.first, levels.low.first),
        fma(float(codes >> (16 + 4 * high)), levels.step.second, levels.low.second)};
  }
}

#define KV_MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
      "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"                            \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                \
      : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b[0].bits), \
        "r"(b[1].bits))

template <typename E>
METAL_FUNC void multiply(float* c, const Pair<E>* a, const Pair<E>* b, int lane) {
  if constexpr (cuda::std::is_same_v<E, half>) {
    KV_MMA("f16");
  } else if constexpr (sizeof(E) == 2) {
    KV_MMA("bf16");
  } else {
    // Summing each tile apart before adding it to c keeps the rounding error of long sums low.
    float sum[4] = {};
    UNROLL
    for (int k = 0; k < 16; k++) {
      const int source = k % 8 * 4 + tile_quad(lane);
      const float first = __shfl_sync(~0u, b[k / 8].first, source);
      const float second = __shfl_sync(~0u, b[k / 8].second, source);
      UNROLL
      for (int m = 0; m < 2; m++) {
        const Pair<E> pair = a[k / 8 * 2 + m];
        const float left = __shfl_sync(~0u, k % 2 ? pair.second : pair.first, k % 8 / 2, 4);
        sum[2 * m] += left * first;
        sum[2 * m + 1] += left * second;
      }
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
      c[i] += sum[i];
    }
  }
}

// Weights rounded to 16 bits add as much error as the output's own rounding. So precise ones
// carry what they lose, for a second multiply.
template <typename E, int PRECISE>
struct Weights {
  typename Either<PRECISE != 0, uint4, uint2>::type words;
};

template <typename E, int PRECISE>
METAL_FUNC Weights<E, PRECISE> weights_of(const float* four) {
  if constexpr (sizeof(E) == 4) {
    return {{as_type<uint>(four[0]), as_type<uint>(four[1]), as_type<uint>(four[2]), as_type<uint>(four[3])}};
  } else {
    const uint upper = pair_of_floats<E>(four[0], four[1]).bits;
    const uint lower = pair_of_floats<E>(four[2], four[3]).bits;
    if constexpr (PRECISE != 0) {
      return {{transposed(upper), transposed(lower),
               transposed(residues<E>(four, upper)), transposed(residues<E>(four + 2, lower))}};
    } else {
      return {{transposed(upper), transposed(lower)}};
    }
  }
}

template <typename E, int PRECISE>
METAL_FUNC void add_weighted(float* c, const Pair<E>* a, Weights<E, PRECISE> weights, int lane) {
  if constexpr (sizeof(E) == 4) {
    const Pair<E> b[2] = {
        {as_type<float>(weights.words.x), as_type<float>(weights.words.y)},
        {as_type<float>(weights.words.z), as_type<float>(weights.words.w)}};
    multiply(c, a, b, lane);
  } else {
    const Pair<E> coarse[2] = {{weights.words.x}, {weights.words.y}};
    multiply(c, a, coarse, lane);
    if constexpr (PRECISE != 0) {
      const Pair<E> fine[2] = {{weights.words.z}, {weights.words.w}};
      multiply(c, a, fine, lane);
    }
  }
}

} // namespace kv
