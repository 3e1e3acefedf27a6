// Runs a kernel's threads as fibers. Threadgroups go in shuffled order. Within one, simdgroups
// run as far ahead of each other as barriers allow, and lanes in shuffled order.
#undef _FORTIFY_SOURCE // It forbids jumping between stacks.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
// Jump without the sanitizer's wrapper, which would forget the frames left on the other stack.
#define SAVE(place) __builtin_setjmp(place)
#define JUMP(place) __builtin_longjmp(place, 1)
typedef void* Place[5];
#else
#define SAVE(place) _setjmp(place)
#define JUMP(place) _longjmp(place, 1)
typedef jmp_buf Place;
#endif

namespace {

struct Position {
  unsigned in_grid[3], group[3], groups[3], in_group, lane, simdgroup;
};
typedef void (*Kernel)(void**, const Position*);
enum State { READY, EXCHANGING, AT_BARRIER, DONE };

struct Context {
  Place place;
  const void* stack = nullptr;
  size_t stack_size = 0;
};

struct Fiber : Context {
  Position position;
  State state;
  int site;
  unsigned turn;
};

constexpr size_t STACK = 256 * 1024;
Context scheduler;
Fiber fibers[1024], *current;
unsigned n_started;
unsigned offered[32][2][32][4]; // Two sets, since a lane may offer again before all have read.
Kernel kernel;
void** arguments;

__attribute__((noinline, no_sanitize("address"))) void jump(Context& to) { JUMP(to.place); }

__attribute__((noinline)) void switch_to(Context& from, Context& to) {
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
  if (!SAVE(from.place)) jump(to);
  const bool to_fiber = &from != &scheduler;
  __sanitizer_finish_switch_fiber(
      fake_stack, to_fiber ? &scheduler.stack : nullptr, to_fiber ? &scheduler.stack_size : nullptr);
#else
  if (!SAVE(from.place)) jump(to);
#endif
}

void pause(State state, int site) {
  current->state = state;
  current->site = site;
  switch_to(*current, scheduler);
}

void fiber_main() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_size);
#endif
  for (;;) {
    pause(DONE, 0);
    kernel(arguments, &current->position);
  }
}

__attribute__((noinline)) void start_fiber(Fiber& fiber) {
  static ucontext_t context;
  void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, fiber_main, 0);
  fiber.stack = stack;
  fiber.stack_size = STACK;
  current = &fiber;
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, stack, STACK);
  if (!SAVE(scheduler.place)) setcontext(&context);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#else
  if (!SAVE(scheduler.place)) setcontext(&context);
#endif
}

bool agree(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.state == first->state && fiber.site == first->site;
  });
}

const char* run_threadgroup(unsigned n_threads, std::minstd_rand& random) {
  std::vector<unsigned> simdgroups(n_threads / 32), lanes(32);
  std::iota(simdgroups.begin(), simdgroups.end(), 0);
  std::iota(lanes.begin(), lanes.end(), 0);
  do {
    std::shuffle(simdgroups.begin(), simdgroups.end(), random);
    for (unsigned simdgroup : simdgroups) {
      Fiber* members = fibers + 32 * simdgroup;
      std::shuffle(lanes.begin(), lanes.end(), random);
      do {
        for (unsigned lane : lanes) {
          current = members + lane;
          switch_to(scheduler, *current);
        }
        if (!agree(members, 32)) return "a simdgroup operation or barrier in divergent code";
      } while (members->state == EXCHANGING);
    }
    if (!agree(fibers, n_threads)) return "a barrier that not every thread reaches";
  } while (fibers->state == AT_BARRIER);
  return nullptr;
}

} // namespace

extern "C" const unsigned (*emulator_exchange(const unsigned* words, int site, unsigned* lane))[4] {
  auto& set = offered[current->position.simdgroup][current->turn++ % 2];
  *lane = current->position.lane;
  memcpy(set[*lane], words, 16);
  pause(EXCHANGING, site);
  return set;
}

// A lane holds two elements of each 8 x 8 matrix. The layout is the one in BaseMMAFrag::get_coord of
// MLX's steel kernels: the bits of a lane are, from the highest, row, column, row, row, column.
extern "C" void emulator_multiply(const float* a, const float* b, float* sum, int site) {
  unsigned lane, words[4];
  memcpy(words, a, 8);
  memcpy(words + 2, b, 8);
  const auto all = (const float (*)[4])emulator_exchange(words, site, &lane);
  const unsigned row_bits = lane & 0b10110, column_bits = lane & 0b01001;
  float x = sum[0], y = sum[1];
#pragma GCC unroll 8
  for (int k = 0; k < 8; k++) {
    const float left = all[row_bits | (k & 4) << 1 | (k & 2) >> 1][k & 1];
    const float* right = all[column_bits | (k & 4) << 2 | (k & 3) << 1];
    x = std::fma(left, right[2], x);
    y = std::fma(left, right[3], y);
  }
  sum[0] = x;
  sum[1] = y;
}

extern "C" void emulator_barrier(int site) { pause(AT_BARRIER, site); }

// Returns null, or what went wrong.
extern "C" const char* emulator_run(
    Kernel entry,
    void** entry_arguments,
    const unsigned* groups,
    unsigned n_threads,
    void (*poison)(),
    unsigned seed) {
  kernel = entry;
  arguments = entry_arguments;
  while (n_started < n_threads) start_fiber(fibers[n_started++]);
  std::minstd_rand random(seed + 1);
  std::vector<size_t> order(size_t(groups[0]) * groups[1] * groups[2]);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (size_t index : order) {
    const unsigned x = index % groups[0], y = index / groups[0] % groups[1];
    const unsigned z = index / groups[0] / groups[1];
    poison();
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
