// One round of a tournament: keep the best ranks of each segment of a query's, in their order.
//
// A threadgroup holds a segment in registers, and searches for the lowest rank that wins.
// Ties go to the older block, so the result does not depend on where segments were cut. Only the
// last segment that has any ranks can be short, so the winners lie side by side for the next round.
#include "placement.h"
#include "rule.h"

namespace kv {

CONSTANT_INT HELD = KV_SEGMENT / KV_THREADS; // the most ranks of a thread
CONSTANT_INT SIMDGROUPS = KV_THREADS / 32;
CONSTANT_INT GUESSES = 16;
CONSTANT_INT BATCH = 8; // the winners that a thread loads together

METAL_FUNC uint count_above(const thread uint* held, int n_held, uint bound) {
  uint count = 0;
  UNROLL
  for (int i = 0; i < HELD; i += 8) {
    if (i < n_held) {
      UNROLL
      for (int j = i; j < i + 8; j++) {
        count += uint(held[j] > bound);
      }
    }
  }
  return count;
}

// The sum over the threads before this one, and that over all. Successive calls alternate `posts`.
METAL_FUNC uint2 running_sum(uint own, threadgroup uint* posts, int simdgroup, int lane) {
  uint2 sums;
  sums.x = 0;
  UNROLL
  for (int mask = 1; mask < 32; mask *= 2) {
    const uint other = simd_shuffle_xor(own, ushort(mask));
    sums.x += lane & mask ? other : 0u;
    own += other;
  }
  if (lane == 0) {
    posts[simdgroup] = own;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  sums.y = 0;
  UNROLL
  for (int other = 0; other < SIMDGROUPS; other++) {
    sums.x += other < simdgroup ? posts[other] : 0u;
    sums.y += posts[other];
  }
  return sums;
}

METAL_FUNC uint largest(uint own, threadgroup uint* posts, int simdgroup, int lane) {
  UNROLL
  for (int mask = 1; mask < 32; mask *= 2) {
    own = max(own, simd_shuffle_xor(own, ushort(mask)));
  }
  if (lane == 0) {
    posts[simdgroup] = own;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (int other = 0; other < SIMDGROUPS; other++) {
    own = max(own, posts[other]);
  }
  return own;
}

// A bound that `wanted` of the `n_ranks` reach, and no more pass. Each trial costs a count of them all.
//
// Trials go down from the best score, at first to its half and then in ever longer strides. Once
// few ranks are in doubt, they are taken to lie evenly. That takes about 10 trials, where plain
// bisection takes 20. Ranks that defeat the guess, as ties do, are bisected after GUESSES.
METAL_FUNC uint lowest_winner(
    const thread uint* held, int n_held, uint n_ranks, uint wanted, threadgroup uint* posts, int simdgroup, int lane) {
  uint high = 0;
  UNROLL
  for (int i = 0; i < HELD; i++) {
    high = max(high, held[i] + 1u); // A local block's rank comes round to 0.
  }
  high = largest(high, posts + 2 * SIMDGROUPS, simdgroup, lane);
  uint low = 1;
  uint reaching_low = n_ranks;
  uint above_high = 0;
  NO_UNROLL
  for (int turn = 0; low < high && reaching_low != wanted; turn++) {
    const uint in_doubt = reaching_low - above_high;
    const float share = in_doubt > wanted || turn >= GUESSES ? 0.5f : float(wanted - above_high) / float(in_doubt);
    const uint stride = min(uint(float(high - low) * share), 1u << min(23 + turn, 31));
    const uint trial = high - min(stride, high - low - 1u);
    const uint own = count_above(held, n_held, trial - 1u);
    const uint count = running_sum(own, posts + turn % 2 * SIMDGROUPS, simdgroup, lane).y;
    if (count >= wanted) {
      low = trial;
      reaching_low = count;
    } else {
      high = trial - 1u;
      above_high = count;
    }
  }
  return low;
}

} // namespace kv

KERNEL_BODY {
  THREADGROUP_ARRAY uint posts[3 * kv::SIMDGROUPS];
  THREADGROUP_ARRAY ushort winners[KV_MOST];
  const int lane = thread_index_in_simdgroup;
  const int simdgroup = simdgroup_index_in_threadgroup;
  const int own = 32 * simdgroup + lane;
  const device int* fields = kv::plan_row(plan, threadgroup_position_in_grid.z);
  const int query = threadgroup_position_in_grid.x % uint(ranks_shape[2]);
  const int position = fields[kv::START] + query;
  const bool real = query < fields[kv::COUNT];
  const int wanted = rule[kv::WANTED];
  const int segment = rule[kv::SEGMENT];
  const bool last_round = threadgroups_per_grid.y == 1;

  int n_ranks = real ? kv::n_blocks(rule, position) : 0;
  for (int round = 0; round < rule[kv::ROUND]; round++) {
    n_ranks = n_ranks / segment * wanted + min(n_ranks % segment, wanted);
  }
  const int begin = threadgroup_position_in_grid.y * segment;
  const int n_own = last_round ? n_ranks : min(n_ranks - begin, segment);
  if (n_own <= 0 && !last_round) {
    return;
  }
  const int64_t list =
      int64_t(threadgroup_position_in_grid.z) * threadgroups_per_grid.x + threadgroup_position_in_grid.x;
  const int64_t source = list * rule[kv::WIDTH] + begin;

  // Each thread holds a run of ranks. Widths are multiples of 4, so a wide load stays in its list.
  const int n_held = (n_own + 8 * KV_THREADS - 1) / (8 * KV_THREADS) * 8;
  uint held[kv::HELD];
  UNROLL
  for (int i = 0; i < kv::HELD; i += 4) {
    const int left = i < n_held ? n_own - own * n_held - i : 0;
    uint4 four = {};
    if (left > 0) {
      four = *reinterpret_cast<const device uint4*>(ranks + source + own * n_held + i);
    }
    held[i] = four.x;
    held[i + 1] = left > 1 ? four.y : 0u;
    held[i + 2] = left > 2 ? four.z : 0u;
    held[i + 3] = left > 3 ? four.w : 0u;
  }

  const int n_winners = min(n_own, wanted);
  const uint lowest = n_own > wanted ? kv::lowest_winner(held, n_held, n_own, wanted, posts, simdgroup, lane) : 0u;

  // All above the lowest win, and as many of its equals as there is room for. One sum counts both.
  const uint above = kv::count_above(held, n_held, lowest);
  const uint equal = lowest == 0 ? 0u : kv::count_above(held, n_held, lowest - 1u) - above;
  const uint2 sums = kv::running_sum(above | (equal << 16), posts + 2 * kv::SIMDGROUPS, simdgroup, lane);
  const int room = n_winners - int(sums.y & 0xffffu);
  int place = int(sums.x & 0xffffu) + min(int(sums.x >> 16), room);
  int room_left = room - int(sums.x >> 16);
  UNROLL
  for (int i = 0; i < kv::HELD; i++) {
    const bool ties = held[i] == lowest;
    if (held[i] > lowest || (ties && room_left > 0)) {
      winners[place++] = ushort(own * n_held + i);
    }
    room_left -= int(ties);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int64_t target = list * rule[kv::KEPT] + threadgroup_position_in_grid.y * wanted;
  const bool unfinished = real && (position + 1) % rule[kv::GROUP] != 0;
  const int n_written = last_round ? rule[kv::KEPT] : n_winners;
  const int after = unfinished ? position / rule[kv::GROUP] : -1;
  const bool first_round = rule[kv::ROUND] == 0;
  for (int first = own; first < n_written; first += kv::BATCH * KV_THREADS) {
    int number[kv::BATCH];
    uint rank[kv::BATCH];
    UNROLL
    for (int j = 0; j < kv::BATCH; j++) {
      const int i = first + j * KV_THREADS;
      number[j] = i == n_winners ? after : -1;
      rank[j] = 0;
      if (i < n_winners) {
        number[j] = first_round ? begin + winners[i] : numbers[source + winners[i]];
        rank[j] = ranks[source + winners[i]];
      }
    }
    UNROLL
    for (int j = 0; j < kv::BATCH; j++) {
      if (first + j * KV_THREADS < n_written) {
        best[target + first + j * KV_THREADS] = number[j];
        best_ranks[target + first + j * KV_THREADS] = rank[j];
      }
    }
  }
}
