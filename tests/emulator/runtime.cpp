// Runs a kernel's threads as fibers. Threadgroups go in shuffled order. Within one, simdgroups
// run as far ahead of each other as barriers allow, and lanes in shuffled order.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace {

struct Position {
  unsigned in_grid[3], group[3], groups[3], in_group, lane, simdgroup;
};
struct Exchanged {
  const unsigned* words;
  unsigned lane;
};
typedef void (*Kernel)(void**, const Position*);
enum State { EXCHANGING, MULTIPLYING, AT_BARRIER, DONE, STATES };

struct Context {
  void* place[5];
  const void* stack = nullptr;
  size_t stack_size = 0;
};

struct Fiber : Context {
  Context* next; // The next lane to run, or after the last one the scheduler.
  Position position;
  unsigned turn;
};

constexpr size_t STACK = 256 * 1024;
Context scheduler, *current;
Fiber fibers[1024];
unsigned n_started;
int stops[1024]; // For each thread, the call site at which it waits and its state.
unsigned offered[2][32]; // Two sets, since a lane may offer again before all have read.
float left[32][2], right[32][2], *sums[32];
Kernel kernel;
void** arguments;

// These builtins save less than setjmp does. They also avoid the sanitizer's wrapper, which would
// forget the frames left on the other stack.
__attribute__((noipa, no_sanitize("address"))) void jump(Context& to) {
  __builtin_longjmp(to.place, 1);
}

#ifdef __SANITIZE_ADDRESS__
Context* previous;
void leave(Context& from, Context& to, void** fake_stack) {
  previous = &from;
  __sanitizer_start_switch_fiber(fake_stack, to.stack, to.stack_size);
}
void arrive(void* fake_stack) {
  __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->stack_size);
}
#else
void leave(Context&, Context&, void**) {}
void arrive(void*) {}
#endif

// Hands `result` through, so that callers can end in a jump here. Each return that follows a switch
// is mispredicted, and those are most of what a switch costs.
__attribute__((noipa)) Exchanged switch_to(Context& from, Context& to, Exchanged result = {}) {
  void* fake_stack = nullptr;
  current = &to;
  leave(from, to, &fake_stack);
  if (!__builtin_setjmp(from.place)) jump(to);
  arrive(fake_stack);
  return result;
}

Fiber& running() { return *static_cast<Fiber*>(current); }

inline Exchanged pause(State state, int site, Exchanged result = {}) {
  stops[running().position.in_group] = site * STATES + state;
  return switch_to(running(), *running().next, result);
}

void fiber_main() {
  arrive(nullptr);
  for (;;) {
    pause(DONE, 0);
    kernel(arguments, &running().position);
  }
}

__attribute__((noipa)) void start_fiber(unsigned index) {
  static ucontext_t context;
  Fiber& fiber = fibers[index];
  void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fiber.stack = stack;
  fiber.stack_size = STACK - index % 32 * 128; // Or all lanes compete for the same cache lines.
  fiber.next = &scheduler;
  fiber.position.in_group = index;
  getcontext(&context);
  context.uc_stack = {stack, 0, fiber.stack_size};
  makecontext(&context, fiber_main, 0);
  current = &fiber;
  void* fake_stack = nullptr;
  leave(scheduler, fiber, &fake_stack);
  if (!__builtin_setjmp(scheduler.place)) setcontext(&context);
  arrive(fake_stack);
}

bool agree(const int* first, unsigned count) { return !memcmp(first, first + 1, 4 * (count - 1)); }

// A lane holds two elements of each 8 x 8 matrix. The layout is the one in BaseMMAFrag::get_coord of
// MLX's steel kernels: the bits of a lane are, from the highest, row, column, row, row, column.
constexpr int lane_of(int row, int column) {
  return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1;
}

void multiply() {
#pragma GCC unroll 8
  for (int row = 0; row < 8; row++) {
#pragma GCC unroll 2
    for (int column = 0; column < 8; column += 4) { // Four neighbours lie in two lanes in a row.
      float *const *sum = sums + lane_of(row, column), others[4];
      float four[4] = {sum[0][0], sum[0][1], sum[1][0], sum[1][1]};
#pragma GCC unroll 8
      for (int k = 0; k < 8; k++) {
        const float factor = left[lane_of(row, k)][k & 1];
        memcpy(others, right + lane_of(k, column), 16);
        for (int i = 0; i < 4; i++) four[i] = __builtin_fmaf(factor, others[i], four[i]);
      }
      memcpy(sum[0], four, 8);
      memcpy(sum[1], four + 2, 8);
    }
  }
}

const char* run_threadgroup(unsigned n_threads, std::minstd_rand& random) {
  unsigned simdgroups[32], lanes[32];
  std::iota(simdgroups, simdgroups + 32, 0);
  std::iota(lanes, lanes + 32, 0);
  do {
    std::shuffle(simdgroups, simdgroups + n_threads / 32, random);
    for (unsigned s = 0; s < n_threads / 32; s++) {
      const unsigned first = 32 * simdgroups[s];
      std::shuffle(lanes, lanes + 32, random);
      Context* head = &scheduler;
      for (unsigned lane : lanes) {
        fibers[first + lane].next = head;
        head = &fibers[first + lane];
      }
      do {
        switch_to(scheduler, *head);
        if (!agree(stops + first, 32)) return "a simdgroup operation or barrier in divergent code";
        if (stops[first] % STATES == MULTIPLYING) multiply();
      } while (stops[first] % STATES < AT_BARRIER);
    }
    if (!agree(stops, n_threads)) return "a barrier that not every thread reaches";
  } while (stops[0] % STATES == AT_BARRIER);
  return nullptr;
}

} // namespace

extern "C" Exchanged emulator_exchange(unsigned word, int site) {
  const unsigned lane = running().position.lane;
  unsigned* set = offered[running().turn++ % 2];
  set[lane] = word;
  return pause(EXCHANGING, site, {set, lane});
}

// The scheduler adds the product to every lane's `sum`, once all have come here.
extern "C" void emulator_multiply(const float* a, const float* b, float* sum, int site) {
  const unsigned lane = running().position.lane;
  memcpy(left[lane], a, 8);
  memcpy(right[lane], b, 8);
  sums[lane] = sum;
  pause(MULTIPLYING, site);
}

extern "C" void emulator_barrier(int site) { pause(AT_BARRIER, site); }

// Returns null, or what went wrong.
extern "C" const char* emulator_run(
    Kernel entry,
    void** entry_arguments,
    const unsigned* groups,
    unsigned n_threads,
    char* threadgroup_memory,
    size_t threadgroup_bytes,
    unsigned seed) {
  kernel = entry;
  arguments = entry_arguments;
  while (n_started < n_threads) start_fiber(n_started++);
  std::minstd_rand random(seed + 1);
  std::vector<size_t> order(size_t(groups[0]) * groups[1] * groups[2]);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (size_t index : order) {
    const unsigned x = index % groups[0], y = index / groups[0] % groups[1];
    const unsigned z = index / groups[0] / groups[1];
    if (threadgroup_bytes) memset(threadgroup_memory, -1, threadgroup_bytes);
    for (unsigned t = 0; t < n_threads; t++) {
      fibers[t].turn = 0;
      fibers[t].position = {
          {x * n_threads + t, y, z}, {x, y, z}, {groups[0], groups[1], groups[2]}, t, t % 32, t / 32};
    }
    if (const char* fault = run_threadgroup(n_threads, random)) {
      n_started = 0; // Those fibers are stuck inside the kernel.
      return fault;
    }
  }
  return nullptr;
}
