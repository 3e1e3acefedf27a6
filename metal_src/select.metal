// One round of a tournament: keep the best ranks of each segment of a query's, in their order.
//
// A threadgroup holds a segment in registers, and finds the lowest rank that wins by bisection.
// Ties go to the older block, so the result does not depend on where segments were cut. Only the
// last segment that has any ranks can be short, so the winners lie side by side for the next round.
#include "placement.h"
#include "rule.h"

namespace kv {

CONSTANT_INT HELD = KV_SEGMENT / KV_THREADS; // the most ranks of a thread
CONSTANT_INT SIMDGROUPS = KV_THREADS / 32;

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
  uint lowest = 0;
  if (n_own > wanted) {
    NO_UNROLL
    for (int bit = 31; bit >= 0; bit--) {
      const uint trial = lowest | (1u << bit);
      const uint reaching = kv::count_above(held, n_held, trial - 1u);
      const uint count = kv::running_sum(reaching, posts + bit % 2 * kv::SIMDGROUPS, simdgroup, lane).y;
      lowest = count >= uint(wanted) ? trial : lowest;
      if (count == uint(wanted)) {
        break;
      }
    }
  }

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
  for (int i = own; i < (last_round ? rule[kv::KEPT] : n_winners); i += KV_THREADS) {
    int number = i == n_winners && unfinished ? position / rule[kv::GROUP] : -1;
    uint rank = 0;
    if (i < n_winners) {
      number = rule[kv::ROUND] == 0 ? begin + winners[i] : numbers[source + winners[i]];
      rank = ranks[source + winners[i]];
    }
    best[target + i] = number;
    best_ranks[target + i] = rank;
  }
}
